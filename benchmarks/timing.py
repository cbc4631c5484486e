"""The stopwatch that all benchmarks share."""

import time


def timed(work, *arguments, **keywords):
    """Return the seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = work(*arguments, **keywords)
    return time.perf_counter() - start, result


def fastest(work, repeats=3):
    return min(timed(work)[0] for _ in range(repeats))
