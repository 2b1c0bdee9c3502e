"""The processes of `devrole serve`: workers, their supervisor, and signals."""

import asyncio
import gc
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import ExitStack
from multiprocessing.connection import wait
from tempfile import TemporaryDirectory

from .config import ProxyConfig
from .logs import configure_logging, logger
from .server import open_proxy

_SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_INTERVAL_SECONDS = 0.2
_MACOS_MAX_OPEN_FILES = 10_240


def run_workers(
    config: ProxyConfig, sockets: list[socket.socket], worker_count: int
) -> None:
    """Serve until a signal, then drain. A second signal aborts the open requests."""
    _raise_open_file_limit()
    if worker_count == 1:
        _run_worker(config, sockets)
        return
    with ExitStack() as stack:
        # prometheus_client reads this on import, so it applies only to the children.
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            directory = stack.enter_context(TemporaryDirectory(prefix="devrole-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
        _supervise_workers(config, sockets, worker_count)


def _supervise_workers(
    config: ProxyConfig, sockets: list[socket.socket], worker_count: int
) -> None:
    """Keep `worker_count` processes running, and forward shutdown signals to them."""
    workers: list[multiprocessing.Process] = []
    is_shutting_down = False

    def handle_signal(*_: object) -> None:
        nonlocal is_shutting_down
        for worker in workers:
            if is_shutting_down:
                worker.kill()
            else:
                worker.terminate()
        is_shutting_down = True

    for signal_number in _SHUTDOWN_SIGNALS:
        signal.signal(signal_number, handle_signal)
    if sys.platform != "win32":
        # The fork server imports the package once, for all workers.
        multiprocessing.set_forkserver_preload([__name__])
    while workers or not is_shutting_down:
        while len(workers) < worker_count and not is_shutting_down:
            worker = multiprocessing.Process(
                target=_run_child_worker, args=(config, sockets), daemon=True
            )
            worker.start()
            workers.append(worker)
            logger.info("Started worker %d", worker.pid)
            if is_shutting_down:  # the signal arrived before it was in the list
                worker.terminate()
        if is_shutting_down:
            for listening_socket in sockets:
                listening_socket.close()
        wait([worker.sentinel for worker in workers], _POLL_INTERVAL_SECONDS)
        exited_workers = [worker for worker in workers if not worker.is_alive()]
        for worker in exited_workers:
            workers.remove(worker)
            if not is_shutting_down:
                logger.error("Worker %d exited with %d", worker.pid, worker.exitcode)


def _run_child_worker(config: ProxyConfig, sockets: list[socket.socket]) -> None:
    configure_logging(log_format=config.log_format)
    _run_worker(config, sockets)


def _run_worker(config: ProxyConfig, sockets: list[socket.socket]) -> None:
    # A full collection stalls every stream, so exclude the imported modules from it.
    gc.freeze()
    # After freeing a block of this size, glibc stops returning each body's pages to
    # the kernel and faulting them in again: see M_MMAP_THRESHOLD in mallopt(3).
    bytes(4 << 20)
    if sys.platform == "win32":
        asyncio.run(_serve_until_signal(config, sockets))
    else:
        import uvloop

        uvloop.run(_serve_until_signal(config, sockets))


async def _serve_until_signal(
    config: ProxyConfig, sockets: list[socket.socket]
) -> None:
    """Serve until a shutdown signal arrives or the supervisor exits."""
    supervisor = multiprocessing.parent_process()
    is_shutting_down = False

    def handle_signal(*_: object) -> None:
        nonlocal is_shutting_down
        # A child may get a signal twice: from the supervisor and from the terminal.
        if is_shutting_down and supervisor is None:
            os._exit(1)
        is_shutting_down = True

    for signal_number in _SHUTDOWN_SIGNALS:
        signal.signal(signal_number, handle_signal)
    async with open_proxy(config, sockets, drain=True):
        while not is_shutting_down and (supervisor is None or supervisor.is_alive()):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)


def _raise_open_file_limit() -> None:
    """Raise the soft limit, which is usually 1,024. Each stream needs two sockets."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        new_limit = hard_limit
        if hard_limit == resource.RLIM_INFINITY:
            new_limit = max(soft_limit, _MACOS_MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
