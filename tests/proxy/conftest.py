import logging
from contextlib import AsyncExitStack

import pytest

from ..support.proxy import accept_request, run_proxy_in_process, run_upstream


@pytest.fixture(autouse=True)
def capture_info_logs(caplog):
    caplog.set_level(logging.INFO, "devrole_middleware")


@pytest.fixture
async def exit_stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_servers(exit_stack):
    """Return a function that starts an upstream with `handler`, and a proxy for it.

    The proxy sends no probe, so the upstream records only the test's requests.
    """

    async def start_servers(
        handler=accept_request, *flags, url_suffix="", read_body=True, **config_fields
    ):
        upstream = await exit_stack.enter_async_context(
            run_upstream(handler, read_body=read_body)
        )
        proxy = await exit_stack.enter_async_context(
            run_proxy_in_process(
                upstream.url + url_suffix, "--no-fit", *flags, **config_fields
            )
        )
        return proxy, upstream

    return start_servers
