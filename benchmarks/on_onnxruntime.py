"""Observing and checking a model under ONNX Runtime."""

import tempfile
from pathlib import Path

import onnx
import onnxruntime

import tensortap as tt
from benchmarks import models, observing
from benchmarks.measure import Row, in_new_process, paired, peak_memory


def observe_and_check(name):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = in_new_process(models.in_onnx, name, folder)
        marked = in_new_process(_mark_all, path, folder)
        plain, observed, keeping, peers = (
            in_new_process(_memory_of, *x, inputs)
            for x in ((_plain, path), (_observed, path), (_keeping, path), (_plain, marked))
        )
        run = _plain(path, inputs)
        program = tt.load(path, inputs)
        rows = list(observing.rows("onnxruntime", name, program, run, 1.25, statistics_limit=None))
        reports = []
        checking = paired(
            lambda: reports.append(tt.check(path, inputs)), lambda: _plain(path, inputs)()
        )
        return [
            *rows,
            Row("onnxruntime: empty callback, peak memory", name, observed / plain, 1.6),
            Row("onnxruntime: check", name, checking, 6, reports[0].verdict),
            Row("onnxruntime: all values kept, time", name, paired(_keeping(path, inputs), run)),
            Row("onnxruntime: all values kept, peak memory", name, keeping / plain),
            Row("peer: Polygraphy's mark-all, time", name, paired(_plain(marked, inputs), run)),
            Row("peer: Polygraphy's mark-all, peak memory", name, peers / plain),
        ]


def long_callback():
    """The scores of its attention are then larger than any of its weights."""
    path, inputs = models.in_onnx("MiniLM", None, (2, 512))
    plain, ours = (in_new_process(_memory_of, x, path, inputs) for x in (_plain, _observed))
    return [Row("onnxruntime: empty callback at 2x512, peak memory", "MiniLM", ours / plain, 1.3)]


def memory_of_check(name):
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = in_new_process(models.in_onnx, name, folder)
        plain = in_new_process(_memory_of, _plain, path, inputs)
        verdict, ours = in_new_process(_checked, path, inputs)
    return [Row("onnxruntime: check, peak memory", name, ours / plain, 1.6, verdict)]


def _checked(path, inputs):
    return tt.check(path, inputs).verdict, peak_memory()


def _plain(model, inputs):
    settings = onnxruntime.SessionOptions()
    # Otherwise its threads go on spinning after a run, on the cores that the other side needs.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, settings)
    return lambda: session.run(None, inputs)


def _observed(path, inputs):
    program = tt.load(path, inputs)
    return lambda: program.run(callback=observing.ignore)


def _keeping(path, inputs):
    program = tt.load(path, inputs)
    return lambda: program.run(callback={}.__setitem__)


def _mark_all(path, folder):
    """A file in which every value is an output, so that the peer starts from a file too."""
    from polygraphy.backend.onnx import modify_outputs
    from polygraphy.constants import MARK_ALL

    marked, model = Path(folder, "marked.onnx"), modify_outputs(onnx.load(path), outputs=MARK_ALL)
    onnx.save(model, marked, save_as_external_data=Path(f"{path}.data").exists())
    return marked


def _memory_of(runner, path, inputs):
    run = runner(path, inputs)
    run(), run()
    return peak_memory()
