"""Where output goes."""

import functools
import logging
import pprint
import sys
import warnings

from printing.spellings.props import (
    Box,
    Notebook,
    adapter,
    log,
    one_graph,
    prefixed,
    say,
    shout,
    with_extras,
)


@one_graph()
def stream_methods(x):
    sys.stdout.write(f"out {x}\n")
    sys.stderr.write("err " + str(x))
    sys.stdout.writelines(f"{v}\n" for v in (x, 2))
    sys.stdout.flush()
    print(sys.stdout.write("abc"), file=sys.stdout)
    return x + 1


@one_graph()
def pretty(x):
    pprint.pprint({"b": x, "a": [x * 2] * 3}, width=40)
    pprint.pp([x], stream=sys.stderr)
    print(pprint.pformat({"x": x}))
    return x + 1


@one_graph()
def aliases(x):
    show = print
    show(x)
    shout(x)
    say("bound %s", x)
    getattr(log, "warn" + "ing")("by name %s", x)
    functools.partial(print, end="?\n")(x)
    return x + 1


@one_graph(
    with_extras(
        lambda call: (logging.info, logging.error, print)[call],
        lambda call: (log.info, log.error, adapter.error)[call],
        lambda call: (str, repr, pprint.pformat)[call],
    )
)
def output_functions_passed_in(x, function, method, to_text):
    function("function")
    method("method")
    print(to_text("text"))
    return x + 1


@one_graph()
def logger_methods(x):
    log.warning(f"f-string {x}")
    log.log(logging.ERROR, "level %d", x.sum())
    log.critical("%(x)s", {"x": x}, extra={"step": 1})
    log.exception("nothing is being handled")
    logging.debug("disabled %s", x)
    logging.getLogger("effects.child").info("%r", Box(x))
    log.getChild("other").info(x)
    return x + 1


@one_graph()
def logger_questions(x):
    if log.isEnabledFor(logging.DEBUG):
        log.debug("level %d, %s", log.getEffectiveLevel(), x)
    if logging.getLogger().isEnabledFor(logging.DEBUG):
        x = x * 100
    return x + 1


@one_graph()
def adapters(x):
    adapter.info("plain %s", x)
    prefixed.warning("own %s", x)
    if prefixed.isEnabledFor(logging.INFO):
        prefixed.info(f"{x.sum()}")
    return x + 1


def _deprecated(x):
    warnings.warn(f"old {x}", RuntimeWarning, stacklevel=2)
    log.info("for my caller", stacklevel=2)


@one_graph()
def warning_forms(x):
    _deprecated(x)
    warnings.warn(RuntimeWarning(f"instance {x.sum()}"))
    warnings.warn("for the caller", category=RuntimeWarning, stacklevel=2)
    return x + 1


@one_graph(with_extras(lambda call: Notebook()))
def file_is_a_user_object(x, notebook):
    print("a", x, file=notebook)
    return len(notebook.pages), notebook.pages
