"""Real llama-server and Ollama render tool histories with defects, through `serve`."""

import json
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import httpx
import pytest

from ..support.conversations import APIS, V1_APIS
from ..support.history_prompts import find_history_errors
from ..support.processes import (
    get_last_prompt,
    read_modelfile,
    run_ollama,
    run_proxy,
)
from ..support.prompts import fetch_llama_prompt, fetch_ollama_prompt
from ..support.templates import run_zero_model

CASE_LINES = Path(__file__).with_name("histories.jsonl").read_text().splitlines()
CASES_BY_TEMPLATE = {
    template: list(cases)
    for template, cases in groupby(
        sorted(map(json.loads, CASE_LINES), key=itemgetter("template")),
        key=itemgetter("template"),
    )
}


def is_rendered_correctly(llama, target, case):
    url = target.url + case["path"]
    if httpx.post(url, json=case["body"], timeout=120, verify=False).is_error:
        return False
    prompt = get_last_prompt(llama)
    offsets = [prompt.find(text) for text in case.get("in_order", ())]
    if -1 in offsets or offsets != sorted(offsets):
        return False
    if "min_input_tokens" not in case:
        return True
    response = httpx.post(f"{url}/count_tokens", json=case["body"], verify=False)
    return response.json()["input_tokens"] >= case["min_input_tokens"]


@pytest.mark.parametrize("template", CASES_BY_TEMPLATE)
def test_reported_history_renders_only_through_the_proxy(template):
    with run_zero_model(template) as llama, run_proxy(llama.url) as proxy:
        actual = {
            case["id"]: [
                is_rendered_correctly(llama, each, case) for each in (llama, proxy)
            ]
            for case in CASES_BY_TEMPLATE[template]
        }
    assert actual == {case_id: [False, True] for case_id in actual}


@pytest.mark.parametrize(
    "template", ["gemma4", "llama3_1", "mistral_large_4", "mistral_nemo", "qwen3_8"]
)
def test_llama_server_renders_each_text_once(template):
    with run_zero_model(template) as llama, run_proxy(llama.url) as proxy:
        fetch_prompt = partial(fetch_llama_prompt, llama, proxy)
        errors = {api: find_history_errors(fetch_prompt, api) for api in V1_APIS}
    assert errors == {api: {} for api in V1_APIS}


@pytest.fixture(scope="module")
def fetch_prompt_from_ollama():
    modelfiles = {
        "llama3.1": read_modelfile("llama31_ollama"),
        "qwen3.5": "RENDERER qwen3.5\nPARSER qwen3.5",
    }
    for name in modelfiles:
        modelfiles[name] += "\nPARAMETER num_thread 1"
    with (
        run_ollama(modelfiles=modelfiles, model_file="empty.gguf") as ollama,
        run_proxy(ollama.url) as proxy,
    ):
        yield partial(fetch_ollama_prompt, ollama, proxy)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("model", ["llama3.1", "qwen3.5"])
def test_ollama_renders_each_text_once(fetch_prompt_from_ollama, model, api):
    assert find_history_errors(fetch_prompt_from_ollama, api, model) == {}
