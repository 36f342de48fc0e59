"""Memoised recursion that does not use Python's stack.

A model that accumulates a thousand terms in a loop makes a graph a thousand nodes deep.
"""

from collections.abc import Callable, Generator, Hashable, Iterable
from typing import Any, TypeVar

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

# A recursive function written as a generator: `result = yield key` stands for a call to itself.
Steps = Generator[Any, Any, Result]


def recurse(step: Callable[[Key], Steps[Result]], key: Key, memo: dict[Key, Result]) -> Result:
    """Compute `step(key)`, looking up and recording every result in `memo`.

    >>> def triangle(n):
    ...     return n + (yield n - 1) if n else 0
    >>> recurse(triangle, 10_000, {})
    50005000
    """
    if key in memo:
        return memo[key]
    stack = [(key, step(key))]
    result: Any = None
    while stack:
        current, steps = stack[-1]
        try:
            wanted = steps.send(result)
        except StopIteration as finished:
            result = memo[current] = finished.value
            stack.pop()
            continue
        if wanted in memo:
            result = memo[wanted]
        else:
            stack.append((wanted, step(wanted)))
            result = None
    return result


def each(keys: Iterable[Hashable]) -> Steps[list[Any]]:
    """Recurse on several keys: `results = yield from each(keys)`."""
    results = []
    for key in keys:
        results.append((yield key))
    return results
