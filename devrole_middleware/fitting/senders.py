"""Sends probes and runs concurrent work, for async and for synchronous callers.

All of fitting is written as coroutines that wait only through a `Sender`. The methods
of a `BlockingSender` never suspend, so a synchronous caller runs the same coroutines
with `run_blocking`, and gets threads where an async caller gets tasks.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from concurrent.futures import Future
from contextvars import copy_context
from threading import Thread
from typing import Any

from .backend import HTTPRequest, HTTPResponse, Sender, Task
from .blocking import run_blocking


class AsyncSender(Sender):
    """Sends with a coroutine function, on the caller's asyncio event loop."""

    def __init__(self, send: Callable[[HTTPRequest], Awaitable[HTTPResponse]]) -> None:
        self._send = send

    def get_task_scope(self) -> Hashable | None:
        try:
            return asyncio.get_running_loop()
        except RuntimeError:
            return None

    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> Task[T]:
        return asyncio.create_task(coroutine)

    async def wait_for_task[T](
        self, task: Task[T], timeout_seconds: float | None = None
    ) -> T:
        assert isinstance(task, asyncio.Task)
        async with asyncio.timeout(timeout_seconds):
            return await asyncio.shield(task)

    async def run_computation[T](self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def _fetch_response(self, request: HTTPRequest) -> HTTPResponse:
        async with asyncio.timeout(request.timeout_seconds):
            return await self._send(request)


class BlockingSender(Sender):
    """Sends with a blocking, thread-safe function, which enforces the timeout."""

    def __init__(self, send: Callable[[HTTPRequest], HTTPResponse]) -> None:
        self._send = send

    def get_task_scope(self) -> Hashable | None:
        return os.getpid()  # a forked child does not inherit threads

    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> Task[T]:
        future = Future[T]()

        def run_coroutine() -> None:
            try:
                future.set_result(run_blocking(coroutine))
            except BaseException as error:
                future.set_exception(error)

        Thread(target=copy_context().run, args=[run_coroutine], daemon=True).start()
        return future

    async def wait_for_task[T](
        self, task: Task[T], timeout_seconds: float | None = None
    ) -> T:
        assert isinstance(task, Future)
        return task.result(timeout_seconds)

    async def run_computation[T](self, function: Callable[[], T]) -> T:
        return function()

    async def _fetch_response(self, request: HTTPRequest) -> HTTPResponse:
        return self._send(request)
