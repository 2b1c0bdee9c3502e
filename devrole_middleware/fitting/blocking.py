"""Lets one coroutine function serve both sync and async callers.

A coroutine that awaits only blocking functions never suspends, so it needs no event
loop, and also runs in a thread that already has one.
"""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any


def make_awaitable[**P, T](function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    """Wrap the blocking `function` in a coroutine function that never suspends."""

    async def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return call_function


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`, which must not suspend."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a blocking coroutine was suspended")
