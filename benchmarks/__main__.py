"""python -m benchmarks [WORD ...] runs the benchmarks whose names hold every word."""

import sys
import traceback

from benchmarks.measure import in_new_process

SMALL = ("distilgpt2", "resnet-50", "MiniLM")
BENCHMARKS = [
    ("training:recorded", "distilgpt2"),
    ("diffing:iterations",),
    ("diffing:ranks",),
    *(("on_llama_cpp:observe", kind) for kind in ("F16", "Q4_K_M")),
    *(("on_llama_cpp:memory_of_compare", kind) for kind in ("F16", "Q4_K_M")),
    *(("on_onnxruntime:observe_and_check", model) for model in SMALL),
    ("on_onnxruntime:long_callback",),
    ("on_onnxruntime:memory_of_check", "SmolLM2"),
    *(("on_tvm:observe", model) for model in SMALL),
    *(("on_tvm:check", model) for model in SMALL),
    ("on_tvm:short_steps",),
    *(("on_inductor:observe", model) for model in (*SMALL, "SmolLM2")),
    *(("on_inductor:check", model) for model in (*SMALL, "SmolLM2")),
    ("locating:against_bisector",),
    ("locating:minifier",),
    *(("training:checked", model) for model in ("distilgpt2", "SmolLM2")),
    *(("comparing:with_its_export", model) for model in (*SMALL, "SmolLM2")),
    ("comparing:invariance", "SmolLM2"),
    *(("comparing:quantized", style) for style in ("static", "dynamic")),
    ("comparing:size",),
    ("scaling:steps",),
    ("scaling:iterations",),
    *(("answering:buried", x + dtype) for x in ("slots", "bins") for dtype in ("", "_bfloat16")),
]


def main(words):
    chosen = [entry for entry in BENCHMARKS if all(word in " ".join(entry) for word in words)]
    if not chosen:
        sys.exit("No such benchmark. There are:\n" + "\n".join(map(" ".join, BENCHMARKS)))
    holds = True
    for name, *arguments in chosen:
        try:
            rows = in_new_process(f"benchmarks.{name}", *arguments)
        except Exception:  # the hours that the others take are not lost for one
            traceback.print_exc()
            rows, holds = [], False
        for row in rows:
            print(row, flush=True)
            holds &= row.holds
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
