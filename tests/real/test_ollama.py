"""`devrole serve` in front of real Ollama, with its own renderers and Go templates."""

from functools import partial
from pathlib import Path

import httpx
import pytest

from devrole_middleware.fitting.servers.ollama import Ollama

from ..support.conversations import APIS, V1_APIS, build_request, find_markers
from ..support.processes import read_modelfile, run_ollama, run_proxy, wait_until
from ..support.prompts import (
    INLINE_ALIASES,
    compare_conversions,
    fetch_ollama_prompt,
    find_conversation_errors,
    post_request,
    search_policy_twice,
)

# Ollama 0.24 has no renderer for Qwen3.8, so Qwen3.5's is used.
RANDOM_TEST_MODELS = ("llama3.1", "gpt-oss", "qwen3.5")
CODER_MODELFILE = "RENDERER qwen3-coder\nPARSER qwen3-coder"


@pytest.fixture(scope="module")
def ollama():
    modelfiles = {
        "llama3.1": read_modelfile("llama31_ollama"),
        "gpt-oss": read_modelfile("gptoss_ollama"),
        "qwen3.5": "RENDERER qwen3.5\nPARSER qwen3.5",
    }
    modelfiles |= {f"{name}-inline": text for name, text in modelfiles.items()}
    modelfiles["coder"] = CODER_MODELFILE
    modelfiles["short"] = "PARAMETER num_ctx 512\n" + read_modelfile("llama31_ollama")
    for name in modelfiles:
        modelfiles[name] += "\nPARAMETER num_thread 1"
    with run_ollama(modelfiles=modelfiles, model_file="empty.gguf") as server:
        yield server


@pytest.fixture(scope="module")
def proxy(ollama):
    with run_proxy(ollama.url, "--models", INLINE_ALIASES) as server:
        yield server


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("model", RANDOM_TEST_MODELS)
def test_random_conversations_render_each_text_once_in_place(ollama, proxy, model, api):
    fetch_prompt = partial(fetch_ollama_prompt, ollama, proxy)
    assert find_conversation_errors(fetch_prompt, api, model) == {}


@pytest.mark.parametrize("api", V1_APIS)
def test_emulated_converter_gives_the_real_prompt(ollama, api):
    fetch_prompt = partial(fetch_ollama_prompt, ollama, ollama)
    for expected, actual in compare_conversions(
        fetch_prompt, Ollama(), ollama.url, api, "qwen3.5"
    ):
        assert actual == expected


@pytest.mark.parametrize("api", V1_APIS)
def test_emulated_converter_gives_the_real_policy(ollama, api):
    fetch_prompt = partial(fetch_ollama_prompt, ollama, ollama)
    expected, actual = search_policy_twice(
        fetch_prompt, Ollama(), ollama.url, api, "qwen3.5"
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("model", "role_sequence", "direct_markers"),
    [("qwen3.5", "DU", ["U1"]), ("coder", "SUS", ["S0", "U1"])],
)
def test_instruction_that_ollama_drops_is_rendered(
    ollama, proxy, model, role_sequence, direct_markers
):
    request = build_request(role_sequence, model=model)
    direct_prompt = fetch_ollama_prompt(ollama, ollama, "chat", request)
    assert find_markers(direct_prompt) == direct_markers
    proxied_prompt = fetch_ollama_prompt(ollama, proxy, "chat", request)
    assert find_markers(proxied_prompt) == find_markers(request)


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"options": {"stop": "END"}}, {}),
        ({"options": {"num_ctx": 16, "num_predict": 1}}, {}),
        ({"options": {"num_ctx": "text"}}, {}),
        ({}, {"origin": "http://forbidden.test"}),
    ],
    ids=["invalid stop", "tiny context", "invalid context", "forbidden origin"],
)
def test_bad_first_request_does_not_affect_the_next_client(
    ollama, proxy, fields, headers
):
    request = build_request("SSUASU", "ollama", model="coder")
    with run_proxy(ollama.url) as new_proxy:
        post_request(new_proxy, "ollama", request | fields, headers=headers)
        prompt = fetch_ollama_prompt(ollama, new_proxy, "ollama", request)
    assert prompt == fetch_ollama_prompt(ollama, proxy, "ollama", request)
    assert find_markers(prompt) == find_markers(request)


def test_failed_model_load_does_not_affect_the_next_request(ollama):
    request = build_request("LU", model="coder")
    request["messages"][0]["role"] = "system"  # Ollama alone drops the second block
    post_request(ollama, "ollama", {"model": "coder", "messages": [], "keep_alive": 0})
    wait_until(lambda: not httpx.get(f"{ollama.url}/api/ps").json()["models"])
    blob_directory = Path(ollama.process.environ()["HOME"], ".ollama/models/blobs")
    model_path = max(blob_directory.iterdir(), key=lambda path: path.stat().st_size)

    with run_proxy(ollama.url) as new_proxy:
        moved_path = model_path.rename(model_path.with_suffix(".moved"))
        try:
            assert post_request(new_proxy, "chat", request).is_error
        finally:
            moved_path.rename(model_path)
        prompt = fetch_ollama_prompt(ollama, new_proxy, "chat", request)
        assert find_markers(prompt) == ["L0a", "L0b", "U1"], new_proxy.log


def test_requests_that_differ_in_their_billing_line_share_a_prompt(ollama, proxy):
    def fetch_prompts(target):
        prompts = set()
        for version in ("2.1.358.a", "2.1.358.b"):
            line = (
                f"x-anthropic-billing-header: cc_version={version}; cc_entrypoint=cli;"
            )
            system = [{"type": "text", "text": text} for text in (line, "<Z0>")]
            request = build_request("US", "messages", model="qwen3.5", system=system)
            prompts.add(fetch_ollama_prompt(ollama, target, "messages", request))
        return prompts

    assert len(fetch_prompts(ollama)) == 2
    [prompt] = fetch_prompts(proxy)
    assert find_markers(prompt) == ["Z0", "U0", "S1"]


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_late_instruction_survives_truncation(ollama, proxy, api):
    request = build_request("SUASUAUAU", api, model="short")
    prompt = fetch_ollama_prompt(ollama, proxy, api, request)
    assert find_markers(prompt) == find_markers(request)

    request["messages"][5]["content"] += " word" * 600
    for target in (ollama, proxy):
        prompt = fetch_ollama_prompt(ollama, target, api, request)
        assert find_markers(prompt) == ["S0", "S3", "U6", "A7", "U8"]


def test_probes_do_not_load_the_model_twice(ollama):
    options = {"num_ctx": 777, "num_predict": 1}
    request = build_request(
        "DU", "ollama", model="coder", keep_alive=0, options=options
    )
    load_count = ollama.log.count('msg="starting runner"')
    with run_proxy(ollama.url) as new_proxy:
        assert post_request(new_proxy, "ollama", request).status_code == 200
    assert ollama.log.count('msg="starting runner"') == load_count + 1
