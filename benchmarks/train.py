"""A script that knows nothing of tensortap: train.py REPOSITORY STEPS LOG [eager|debug]."""

import contextlib
import json
import sys
import time
from pathlib import Path

import torch
import transformers

repository, steps, log, *how = sys.argv[1:]
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).train()
run = model if how else torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
rows = []
for _ in range(int(steps)):
    tokens, start = torch.randint(1000, 20000, (4, 128)), time.perf_counter()
    with contextlib.ExitStack() as stack:
        if how == ["debug"]:
            from torch.utils._debug_mode import DebugMode

            stack.enter_context(DebugMode())
            stack.enter_context(DebugMode.log_tensor_hashes())
        loss = run(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    rows.append({"loss": loss.item(), "seconds": time.perf_counter() - start, "peak": int(peak)})
Path(log).write_text(json.dumps(rows))
