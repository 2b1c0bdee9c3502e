import pytest

from ..support.processes import run_llama_server, run_proxy


@pytest.fixture(scope="session")
def llama():
    with run_llama_server() as server:
        yield server


@pytest.fixture(scope="session")
def proxy_server(llama):
    with run_proxy(llama.url) as server:
        yield server
