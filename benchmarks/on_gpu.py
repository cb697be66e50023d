"""python -m benchmarks.on_gpu prints what observing costs on a GPU. It needs no network."""

import torch
from torch._inductor.utils import fresh_cache

import tensortap as tt
from benchmarks.measure import Row, paired, seconds
from benchmarks.observing import ignore
from tensortap._compilers.dynamo import redirect


def rows(name, model, x):
    def waited(work):
        def run():
            work()
            if x.is_cuda:
                torch.cuda.synchronize()

        return run

    def infer():
        with torch.no_grad():
            compiled(x)

    def step():
        model.zero_grad()
        compiled(x).square().mean().backward()

    def plain_step():
        with redirect.suspended():
            step()

    def cold(work):
        torch.compiler.reset()
        with fresh_cache():
            return seconds(waited(work))

    compiled, program, reports = torch.compile(model), tt.load(model, x), []
    observed = waited(lambda: program.run(callback=ignore, copy=False))
    yield Row("empty callback", name, paired(observed, waited(infer)))
    with tt.watch(nan=True):
        ratio = paired(waited(step), waited(plain_step))
    yield Row("training step with nan=True", name, ratio)
    ratio = cold(lambda: reports.append(tt.check(model, x))) / cold(infer)
    yield Row("check, time", name, ratio, remark=reports[0].verdict)


def main():
    if not torch.cuda.is_available():
        print("There is no GPU to measure.")
        return
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for row in rows("transformer", model, torch.randn(8, 512, 768, device="cuda")):
        print(row, flush=True)


if __name__ == "__main__":
    main()
