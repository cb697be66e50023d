"""A script that is stopped ends with its files whole, and nothing of it goes on."""

import gzip
import json
import textwrap
import zipfile

import pytest
from watch.support import python

# It calls `stop` itself, which spares each case the import of torch.
HEAD = """\
import asyncio, atexit, contextlib, gzip, logging.handlers, sys, threading, time, zipfile
from concurrent.futures import ThreadPoolExecutor
from tensortap._watch.script import stop

text, binary, packed = open("text", "w"), open("binary", "wb"), gzip.open("packed", "wt")
archive = zipfile.ZipFile("archive", "w")
logging.root.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler("log")))
text.write("kept"), binary.write(b"kept"), packed.write("kept"), logging.warning("kept")
archive.writestr("member", "kept")

def step(ranks=1):
    stop(4, ranks)

def save(*_):
    open("checkpoint", "w").close()

def train():
    while True:
        try:
            time.sleep(0.01)
        except:
            save()
"""
SWALLOWING = {
    "bare": "try: step()\nexcept: save()",
    "by name": "try: step()\nexcept (KeyError, BaseException) as error: save(); raise",
    "as a group": "try: step()\nexcept* BaseException: save()",
    "suppress": "with contextlib.suppress(BaseException): step()",
    "finally": "def f():\n try: step()\n finally: return\nsave(f())",
    "replaced": "try:\n try: step()\n finally: 1 / 0\nexcept Exception: save()",
    "generator": "@contextlib.contextmanager\ndef safe():\n try: yield\n except: save()\n"
    "with safe(): step()",
    "asyncio": "async def f(g): g()\nasync def both(): await asyncio.gather(f(step), f(save))\n"
    "asyncio.run(both())",
    "thread": "threading.Thread(target=step).start()\ntrain()",
    "pool": "with ThreadPoolExecutor() as pool: pool.submit(step)",
    "rank": "threading.Thread(target=train).start()\ntry: step(ranks=2)\nfinally: save()",
    "joined": "(other := threading.Thread(target=train)).start()\n"
    "try: step()\nfinally: other.join()",
}


def stopped(folder, source):
    (folder / "train.py").write_text(f"{HEAD}\n{textwrap.dedent(source)}\nsave()\n")
    done = python("-m", "tensortap", "run", "train.py", cwd=folder)
    assert done.returncode == 4 and not (folder / "checkpoint").exists(), done.stderr
    assert "Traceback" not in done.stderr and "flushed" not in done.stderr, done.stderr
    assert {(folder / name).read_text().strip() for name in ("text", "binary", "log")} == {"kept"}
    assert gzip.decompress((folder / "packed").read_bytes()) == b"kept"
    with zipfile.ZipFile(folder / "archive") as archive:
        assert archive.read("member") == b"kept"
    return done


@pytest.mark.parametrize("how", SWALLOWING)
def test_nothing_goes_on_and_the_files_are_whole(how, tmp_path):
    stopped(tmp_path, SWALLOWING[how])


def test_cleanup_runs_and_other_threads_are_not_waited_for(tmp_path):
    source = """
    @contextlib.contextmanager
    def block():
        try:
            yield
        finally:
            print("with")

    def work():
        while not done.wait(0.01):
            pass
        save()

    done, worker = threading.Event(), threading.Thread(target=work)
    for thread in (worker, threading.Thread(target=train), threading.Timer(600, save)):
        thread.start()
    atexit.register(print, "exit")
    try:
        with block():
            [step() for _ in range(2)]
    except Exception:
        save()
    finally:
        try:
            1 / 0
        except:
            done.set()
        worker.join()
        print("finally")
    """
    (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(source))
    done = python("-m", "tensortap", "run", "train.py", cwd=tmp_path)
    assert done.stdout.split() == ["with", "finally", "exit"], done.stderr
    assert not (tmp_path / "checkpoint").exists() and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_stop_from_a_backward_pass_inside_a_compiled_step(tmp_path):
    source = """
    import torch

    @torch.compile(backend="eager")
    def whole(loss):
        try:
            loss.backward()
        finally:
            print("finally")

    loss = torch.ones(2, requires_grad=True).sum()
    loss.register_hook(torch.compiler.disable(lambda _: step()))
    try:
        whole(loss)
    except:
        save()
    """
    assert stopped(tmp_path, source).stdout == "finally\n"


@pytest.mark.parametrize(
    "change",
    [
        "builtins.print = functools.partial(print, '[12:00]')",
        "sys.stdout = sys.stderr = None",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach()); sys.stderr.close()",
        "threading.Thread(target=lambda: [*iter(print, 0)], daemon=True).start()",
    ],
)
def test_the_report_does_not_go_through_what_the_script_changed(change, tmp_path):
    (tmp_path / "train.py").write_text(f"import builtins, functools, io, sys, threading\n{change}")
    done = python("-m", "tensortap", "check", "train.py", "--json", "--html", "a", cwd=tmp_path)
    assert json.loads(done.stdout)["verdict"] == "inconclusive" and done.returncode == 3
    assert "tensortap: Wrote" in done.stderr
