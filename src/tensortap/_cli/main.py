"""The `tensortap` command: choosing a subcommand, and turning errors into messages."""

from __future__ import annotations

import argparse
import functools
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from tensortap._cli import check, crashes, terminal
from tensortap._cli.status import FAILED, killed_by
from tensortap._core.errors import Error, first_line

# Each has `add_parser(subparsers)`, which sets the default `handler`: arguments -> exit status.
_SUBCOMMANDS = (check,)

_EPILOG = """\
examples:
  tensortap check model.py:build          is the compiled model right, and if not, where not?

`tensortap COMMAND --help` says more."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv`, the process is ours."""
    arguments = _parser().parse_args(argv)
    command = functools.partial(_reporting_errors, arguments)
    if argv is None and arguments.loads_model:
        return crashes.supervise(command, arguments.traceback)
    return command()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensortap",
        description="See inside a compiled model, and find the step that goes wrong.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(loads_model=False, traceback=False)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    for each in (parser, *subparsers.choices.values()):
        each.formatter_class = argparse.RawDescriptionHelpFormatter
        each.allow_abbrev = False
        each.add_argument(
            "--traceback",
            action="store_true",
            default=argparse.SUPPRESS,
            help="show the Python traceback of an error",
        )
    return parser


def _reporting_errors(arguments: argparse.Namespace) -> int:
    try:
        status: int = arguments.handler(arguments)
        return status
    except BrokenPipeError:  # as in `tensortap trace ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return killed_by(signal.SIGPIPE)
    except KeyboardInterrupt:
        if arguments.traceback:
            traceback.print_exc()
        print("tensortap: interrupted.", file=sys.stderr)
        return killed_by(signal.SIGINT)
    except Exception as error:  # left to Python it would exit with 1, which means a fault
        if arguments.traceback:
            traceback.print_exc()
        terminal.complain(str(error) if isinstance(error, Error) else _unexpected(error))
        return FAILED


def _unexpected(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "There is not enough memory. Try smaller inputs."
    return f"Unexpected {first_line(error)}\nRun again with --traceback to see where."
