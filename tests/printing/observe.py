"""Record all that a function shows to the world, to compare it compiled and in eager."""

import contextlib
import io
import logging
import os
import warnings

import torch


class Stream(io.TextIOBase):
    def __init__(self, label, events):
        self.label, self.events = label, events

    def write(self, text):
        if self.events and self.events[-1][0] == self.label:
            self.events[-1] = (self.label, self.events[-1][1] + text)
        elif text:
            self.events.append((self.label, text))
        return len(text)


@contextlib.contextmanager
def captured():
    """Collect stdout, stderr, log records and RuntimeWarnings in one ordered list."""
    events = []
    handler = logging.StreamHandler(Stream("log", events))
    layout = "%(levelname)s %(name)s %(filename)s:%(lineno)d %(funcName)s %(message)s"
    handler.setFormatter(logging.Formatter(layout))
    handler.addFilter(lambda record: record.name.partition(".")[0] in ("root", "effects"))
    root_level = logging.root.level
    logging.root.addHandler(handler)
    logging.root.setLevel(logging.INFO)
    logging.getLogger("effects").setLevel(logging.DEBUG)

    def show(message, category, file, line, *_):
        if category is RuntimeWarning and not file.startswith(os.path.dirname(torch.__file__)):
            events.append(("warning", f"{os.path.basename(file)}:{line} {message}"))

    try:
        with (
            contextlib.redirect_stdout(Stream("out", events)),
            contextlib.redirect_stderr(Stream("err", events)),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("always")
            warnings.showwarning = show
            yield events
    finally:
        logging.root.removeHandler(handler)
        logging.root.setLevel(root_level)


def behaviour(function, make_inputs, calls=3):
    """The events, and the result or the exception, of each of several calls."""
    seen = []
    for call in range(calls):
        with captured() as events:
            inputs = make_inputs(call)
            try:
                result = function(*inputs)
                if isinstance(result, torch.Tensor):
                    if result.requires_grad:
                        result.sum().backward()
                    result = result.tolist()
                ending = repr((result, inputs[0].tolist(), inputs[0].is_leaf and inputs[0].grad))
            except Exception as error:
                ending = f"{type(error).__name__}: {error}"
        seen.append((events, ending))
    return seen


class Counting:
    """A backend that keeps the graphs that it is given."""

    def __init__(self, backend="eager"):
        self.graphs = []
        self._compile = torch._dynamo.lookup_backend(backend)

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return self._compile(graph, inputs)
