"""`devrole launch` reads the model and its context size from real servers."""

import pytest

from ..support.processes import (
    QWEN,
    run_cli,
    run_llama_router,
    run_llama_server,
    run_ollama,
)


def print_codex_command(server, *flags, env=None):
    return run_cli(
        "launch", "codex", "--upstream", server.url, "--print", *flags, env=env
    )


@pytest.fixture(scope="module")
def router():
    with run_llama_router("gemma3", "qwen3_8") as server:
        yield server


def test_llama_server_context_size_is_per_slot():
    with run_llama_server(QWEN, "-c", "2048", "-np", "4", "--no-warmup") as server:
        result = print_codex_command(server)

    assert """smol.gguf"'""" in result.stdout
    assert "model_context_window=512 " in result.stdout
    assert "512 tokens is too small" in result.stderr


def test_llama_router_lists_models(router):
    result = print_codex_command(router, env={"DEVROLE_API_KEY": "dummy"})

    assert result.returncode == 2
    assert result.stderr.endswith("Select one with --model:\n  gemma3\n  qwen3_8\n")


def test_llama_router_requires_api_key(router):
    result = print_codex_command(router, "--model", "gemma3")

    assert result.returncode == 2
    assert "Set DEVROLE_API_KEY" in result.stderr


def test_llama_router_loads_model_for_context_size(router):
    result = print_codex_command(
        router, "--model", "gemma3", env={"DEVROLE_API_KEY": "dummy"}
    )

    assert "model_context_window=1024 " in result.stdout


def test_ollama_context_size_is_the_loaded_one():
    """The model was trained for 8,192 tokens."""
    modelfiles = {"default": "", "limited": "PARAMETER num_ctx 2560"}
    with run_ollama(modelfiles=modelfiles) as server:
        default_result = print_codex_command(server, "--model", "default:latest")
        limited_result = print_codex_command(server, "--model", "limited")

    assert "model_context_window=4096 " in default_result.stdout
    assert "model_context_window=2560 " in limited_result.stdout
    # OLLAMA_NO_CLOUD is set, and Ollama searches through its cloud.
    assert 'web_search="disabled"' in default_result.stdout
