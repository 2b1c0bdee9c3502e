"""The package as users install it: outside the checkout, with no extras."""

import subprocess
import sys

import pytest

from .support.processes import ROOT

USAGE_SCRIPT = """
from importlib.resources import files
from devrole_middleware import DevRoleMiddleware, rewrite

DevRoleMiddleware(None)
for name in ("py.typed", "launch/pi_provider.js"):
    assert (files("devrole_middleware") / name).is_file(), name
print(rewrite(b'{"messages":[{"role":"developer","content":"Hi"}]}').decode())
"""
OPTIONAL_MODULES = {
    "aiohttp",
    "asgiref",
    "asyncio",
    "click",
    "httpx2",
    "jinja2",
    "orjson",
    "starlette",
}


def run_command(*command, cwd=ROOT, check=True):
    return subprocess.run(command, cwd=cwd, check=check, capture_output=True, text=True)


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """The scripts of a new environment, in which pip has installed the checkout."""
    directory = tmp_path_factory.mktemp("venv")
    run_command(sys.executable, "-m", "venv", "--without-pip", directory)
    python = directory / "bin/python"
    run_command(sys.executable, "-m", "pip", "--python", python, "install", ROOT)
    return python.parent


def test_base_install_rewrites_a_request(bin_directory):
    python = bin_directory / "python"
    result = run_command(python, "-c", USAGE_SCRIPT, cwd=bin_directory)
    assert result.stdout == '{"messages":[{"role":"system","content":"Hi"}]}\n'


def test_cli_without_its_extra_prints_the_install_command(bin_directory):
    result = run_command(bin_directory / "devrole", cwd=bin_directory, check=False)
    assert result.stderr.startswith("Error: ")
    assert "pip install '.[cli]'" in result.stderr
    assert "pipx install --force '.[cli]'" in result.stderr


def test_import_loads_no_optional_module():
    code = "import sys, devrole_middleware; print(*sys.modules)"
    loaded_modules = set(run_command(sys.executable, "-c", code).stdout.split())
    assert "msgspec" in loaded_modules
    assert not loaded_modules & OPTIONAL_MODULES
