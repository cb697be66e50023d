"""The rows that every back end has."""

from benchmarks.measure import Row, paired
from tensortap._observe.statistics import statistics


def ignore(name, value):
    pass


def rows(backend, model, program, plain, callback_limit=1.05, statistics_limit=1.25):
    """A callback gets a copy of each value by default. The aims are for one that borrows it."""

    def summarize(name, value):
        statistics(value)

    ratio = paired(lambda: program.run(callback=ignore), plain)
    yield Row(f"{backend}: empty callback", model, ratio)
    ratio = paired(lambda: program.run(callback=ignore, copy=False), plain)
    yield Row(f"{backend}: the same with copy=False", model, ratio, callback_limit)
    ratio = paired(lambda: program.run(callback=summarize, copy=False), plain)
    yield Row(f"{backend}: statistics of every value, copy=False", model, ratio, statistics_limit)
    quarter = next(step.name for step in program.steps[len(program.steps) // 4 :] if step.values)
    ratio = paired(lambda: program.get_output(quarter), program.run)
    yield Row(f"{backend}: get_output a quarter of the way in", model, ratio, 0.35)
