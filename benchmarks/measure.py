"""Ratios of time and memory, and the rows that show them."""

import concurrent.futures
import multiprocessing
import os
import pkgutil
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FEWEST_ROUNDS = 9
SECONDS_FOR_EACH = 4.0


@dataclass(frozen=True)
class Row:
    work: str
    model: str
    ratio: float
    limit: float | None = None  # a peer has none
    remark: str = ""

    @property
    def holds(self) -> bool:
        return self.limit is None or self.ratio <= self.limit

    def __str__(self) -> str:
        limit = "" if self.limit is None else f"{'at most' if self.holds else 'OVER'} {self.limit}"
        return f"{self.work:52}{self.model:15}{self.ratio:7.2f}  {limit:14}{self.remark}".rstrip()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def paired(work: Callable[[], object], baseline: Callable[[], object]) -> float:
    """The median ratio of runs that take turns to go first, after a warm-up of each."""
    work(), baseline()
    ratios: list[float] = []
    end = time.monotonic() + 2 * SECONDS_FOR_EACH
    while len(ratios) < FEWEST_ROUNDS or time.monotonic() < end:
        order = (work, baseline) if len(ratios) % 2 else (baseline, work)
        taken = {function: seconds(function) for function in order}
        ratios.append(taken[work] / taken[baseline])
    return statistics.median(ratios)


def peak_memory() -> int:
    """In kB. Unlike `ru_maxrss`, this does not start from the parent's."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def in_new_process(
    function: Callable[..., Any] | str, *arguments: Any, cache: str | None = None
) -> Any:
    """Call a function, or one named `module:function`, which this process then need not import."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, _use_cache, (cache,)) as pool:
        return pool.submit(_call, function, *arguments).result()


def with_cold_cache(function: Callable[..., Any], *arguments: Any, seed: str | None = None) -> Any:
    """Inductor's cache is empty, or a copy of the folder `seed`."""
    with tempfile.TemporaryDirectory() as cache:
        if seed:
            shutil.copytree(seed, cache, dirs_exist_ok=True)
        return in_new_process(function, *arguments, cache=cache)


def _use_cache(folder: str | None) -> None:
    if folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder


def _call(function: Callable[..., Any] | str, *arguments: Any) -> Any:
    return (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*arguments)
