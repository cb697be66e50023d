"""python -m benchmarks.on_gpu prints what observing costs on a GPU. It needs no network."""

import statistics

import torch
from torch._inductor.utils import fresh_cache

import tensortap as tt
from benchmarks.measure import FEWEST_ROUNDS, Row, paired, seconds
from benchmarks.observing import ignore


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

    def step_time():
        return statistics.median(seconds(waited(step)) for _ in range(FEWEST_ROUNDS))

    def cold(work):
        torch.compiler.reset()
        with fresh_cache():
            return seconds(waited(work))

    compiled, program, reports = torch.compile(model), tt.load(model, x), []
    observed = waited(lambda: program.run(callback=ignore))
    yield Row("empty callback", name, paired(observed, waited(infer)))
    plain = step_time()
    with tt.watch(nan=True):
        ratio = step_time() / plain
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
