"""All that tensortap needs to know of the toy compiler. `docs/architecture.md` explains it."""

from compilers.toy import toy_numpy

from tensortap import Error
from tensortap._core.crashes import Crash
from tensortap._core.errors import reworded
from tensortap._core.experiments import Code
from tensortap._core.graph import Graph
from tensortap._core.model import Compiler, Executable
from tensortap._core.registry import Registration
from tensortap._numerics.pairing import Pairing

REGISTRATION = Registration("compilers.toy.compiler:ToyCompiler.of", ("ONNX",), "onnx", "onnx")


class ToyCompiler(Compiler):
    name = "the toy compiler"

    def __init__(self, disabled=()):
        self.disabled = list(disabled)

    @staticmethod
    def of(options):
        if unknown := options.keys() - {"disabled"}:
            raise Error(f"{unknown.pop()!r} is not an option of toy. Choose: disabled.")
        return ToyCompiler(**options)

    def compile(self, model, feed):
        return ToyExecutable(self, model)

    def without(self, passes):
        return ToyCompiler([*self.disabled, *passes])

    def unoptimized(self):
        return self.without(toy_numpy.PASSES)


class ToyExecutable(Executable):
    def __init__(self, compiler, model):
        self.compiler, self.model = compiler, model
        self.program = toy_numpy.Program(model.graph.standalone(), compiler.disabled)
        pairing = Pairing(model.graph.source)
        self.kernels = {name: pairing.kernel([name]) for name in self.program.kernels}
        self.graph = Graph(tuple(self.kernels.values()))

    def plain(self, feed):
        with reworded(lambda error: Crash(f"The toy compiler fails: {error}", str(error))):
            return dict(zip(self.program.outputs, self.program.run(feed), strict=True))

    def observed(self, feed, observer):
        tap = observer.enter(self.graph, self.model.graph.with_defaults(feed))
        values = self.program.run(
            feed, lambda name, x: tap.step(self.kernels[name], {name: x}, None)
        )
        tap.leave(outputs := dict(zip(self.program.outputs, values, strict=True)))
        return outputs

    def passes(self):
        return {"graph-pass": list(toy_numpy.PASSES)}

    def workarounds(self, faults):
        if faults[0].passes:
            other = self.compiler.without(faults[0].passes)
            yield other.as_workaround("pass", f"disabled={other.disabled}", self.model)

    def code(self):
        compiling = [f"program = toy_numpy.Program(model, {self.compiler.disabled})"]
        imports = ["from compilers.toy import toy_numpy"]
        return Code(compiling, imports), Code(["outputs = program.run(feed)"])
