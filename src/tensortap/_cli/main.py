"""The `tensortap` command: choosing a subcommand, and turning errors into messages."""

from __future__ import annotations

import argparse
import difflib
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import sys
from collections.abc import Sequence

from tensortap._cli import (
    check,
    compare,
    crashes,
    diff,
    get,
    invariance,
    model,
    run,
    terminal,
    trace,
    view,
)
from tensortap._cli.status import FAILED, killed_by
from tensortap._core import protected, registry, streams
from tensortap._core.errors import Error, first_line
from tensortap._watch import stopping

# Each has `add_parser(subparsers)`, which sets the default `handler`: arguments -> exit status.
_SUBCOMMANDS = (check, compare, invariance, trace, get, run, diff, view)

_SIGPIPE = 13  # Windows has no name for it
_EPILOG = """\
examples:
  tensortap check train.py                is its compiled code right? If not, which line is wrong?
  tensortap check model.py:build          the same for one model
  tensortap check model.onnx              or for a model file, on generated inputs
  tensortap compare a.py:build b.onnx     where does an export, a port or an int8 copy differ?
  tensortap invariance FOLDER --text Hi   does it differ in a batch, padded, or with the cache?
  tensortap trace model.py:build          each step, with the statistics of its values
  tensortap get model.py:build hidden     one value from inside the compiled model
  tensortap run --nan train.py            the line where a NaN starts, in an unmodified script
  tensortap diff before after             the first step where two recordings differ

Here build() returns (model, inputs). `tensortap COMMAND --help` says more."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv`, the process is ours."""
    if sys.stderr is None:  # it was closed, and the next file to be opened would take its place
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sys.stderr = os.fdopen(2, "w")
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    command = functools.partial(_reporting_errors, arguments)
    with streams.kept():
        if argv is None and arguments.loads_model:
            status = crashes.supervise(command, arguments.traceback)
        else:
            status = command()
        stopping.wind_up(status)
    return status


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    if not words:
        parser.print_help(sys.stderr)
        parser.exit(FAILED)
    ours, theirs = words, words[:0]
    if "check" in words[:2] and "--" in words:
        end = words.index("--")
        if "-m" in words[:end] or any(word.lower().endswith(".py") for word in words[:end]):
            ours, theirs = words[:end], words[end + 1 :]
    takes_model = parser.parse_known_args(ours)[0].loads_model
    arguments, unknown = parser.parse_known_args(
        model.one_value_to_a_flag(ours) if takes_model else ours
    )
    arguments.script_arguments = theirs
    if unknown:
        is_script = arguments.handler is check.check and check.is_script(arguments)
        advice = " The script's own arguments go after --." if is_script else ""
        terminal.complain(_about_unknown(unknown[0], arguments.parser) + advice)
        parser.exit(FAILED)
    return arguments


def _about_unknown(word: str, parser: argparse.ArgumentParser) -> str:
    flags = re.findall(r"--[\w-]+", parser.format_help().partition("examples:")[0])
    close = difflib.get_close_matches(word.partition("=")[0], flags, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"See {parser.prog} --help."
    kind = "option" if word.startswith("-") else "argument"
    return f"{word} is not an {kind} of {parser.prog}. {advice}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensortap",
        description="See inside a compiled model, and find the step that goes wrong.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(loads_model=False, traceback=False)
    parser.add_argument(
        "--version", action=_ShowVersions, nargs=0, help="show the version and the compilers found"
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    for each in (parser, *subparsers.choices.values()):
        each.formatter_class = argparse.RawDescriptionHelpFormatter
        each.allow_abbrev = False
        each.set_defaults(parser=each)
        each.add_argument(
            "--traceback",
            action="store_true",
            default=argparse.SUPPRESS,
            help="show the Python traceback of an error",
        )
    return parser


def _reporting_errors(arguments: argparse.Namespace) -> int:
    try:
        with protected.inputs():
            status: int = arguments.handler(arguments)
        return status
    except BrokenPipeError:  # as in `tensortap trace ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), streams.stdout().fileno())
        return killed_by(_SIGPIPE)
    except KeyboardInterrupt:
        if arguments.traceback:
            terminal.show_traceback()
        terminal.remark("interrupted.")
        return killed_by(signal.SIGINT)
    except Exception as error:  # left to Python it would exit with 1, which means a fault
        if arguments.traceback:
            terminal.show_traceback()
        terminal.complain(str(error) if isinstance(error, Error) else _unexpected(error))
        return FAILED


def _unexpected(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "There is not enough memory. Try smaller inputs."
    return f"Unexpected {first_line(error)}\nRun again with --traceback to see where."


class _ShowVersions(argparse.Action):
    """The action that prints our version and those of the frameworks."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(f"tensortap {importlib.metadata.version('tensortap')}")
        print(f"  {'python':12} {platform.python_version()}")
        # By module, since builds go by other names, such as onnxruntime-gpu.
        distributions = importlib.metadata.packages_distributions()
        for module, extra in registry.extras().items():
            if module in distributions:
                state = importlib.metadata.version(distributions[module][0])
            elif importlib.util.find_spec(module):
                state = "found, but not installed as a package"
            else:
                state = f"not found: pip install 'tensortap[{extra}]'"
            print(f"  {module:12} {state}")
        parser.exit()
