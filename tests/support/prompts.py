"""Sends requests to real servers, and checks the prompts that they render."""

import ast
import os
import re

import httpx

from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.credentials import ProbeCredentials
from devrole_middleware.fitting.http_client import send_probe
from devrole_middleware.fitting.policy_search import search_policy
from devrole_middleware.fitting.probe_runner import make_batch_renderer
from devrole_middleware.fitting.probes import Rejection
from devrole_middleware.fitting.senders import BlockingSender
from devrole_middleware.fitting.servers.session import ProbeSession

from .conversations import PATHS
from .processes import AUTH_HEADERS, get_last_prompt, wait_until
from .random_conversations import find_prompt_error, generate_request

# The number of random conversations for each model and API.
CONVERSATION_COUNT = int(os.environ.get("CONVERSATIONS", 8))
# The value of `--models` under which each model has an alias with placement `inline`.
INLINE_ALIASES = "*-inline=inline"

# llama-server closes some connections that it has promised to keep alive.
_HEADERS = AUTH_HEADERS | {"connection": "close"}
_CLIENT = httpx.Client(headers=_HEADERS, timeout=300, verify=False)


def post_request(target, api, request, *, path_suffix="", headers=None):
    """POST `request` to the endpoint of `api` at `target`, with a one-token limit."""
    limits = {
        "responses": {"max_output_tokens": 1},
        "ollama": {"options": {"num_predict": 1}, "stream": False},
    }
    body = {"model": "m"} | limits.get(api, {"max_tokens": 1}) | request
    url = target.url + PATHS[api] + path_suffix
    return _CLIENT.post(url, json=body, headers=headers)


def fetch_llama_prompt(llama_server, target, api, request):
    """Return the prompt that `llama_server` evaluates, or the error response."""
    response = post_request(target, api, request)
    if response.is_error:
        return response
    return get_last_prompt(llama_server, request.get("model", ""))


def fetch_ollama_prompt(ollama_server, target, api, request):
    """Return the prompt that `ollama_server` logs, or the error response."""
    offset = ollama_server.log_path.stat().st_size
    response = post_request(target, api, request)
    if response.is_error:
        return response
    return read_ollama_prompt(ollama_server, offset)


def read_ollama_prompt(ollama_server, offset):
    """Return the first prompt that `ollama_server` logs after the byte `offset`."""

    def find_log_entry():
        with ollama_server.log_path.open("rb") as log_file:
            log_file.seek(offset)
            return re.search(rb'"completion request" prompt=(".*")\n', log_file.read())

    # Go's quoted strings use the same escapes as Python's.
    return ast.literal_eval(wait_until(find_log_entry)[1].decode())


def fetch_vllm_prompt(target, api, request):
    """Return the prompt from vLLM's render route, or the error response."""
    for item in request.get("input", ()):
        if item.get("type") == "message":  # a typed message also needs an id
            del item["type"]
    response = post_request(target, api, request, path_suffix="/render")
    if response.is_error:
        return response
    tokens = {"tokens": response.json()["token_ids"]}
    return _CLIENT.post(f"{target.url}/detokenize", json=tokens).json()["prompt"]


def find_conversation_errors(fetch_prompt, api, model="m", *, has_tools=True):
    """Return the error of each random conversation whose prompt is wrong, by seed.

    Odd seeds use the alias of `model` in `INLINE_ALIASES`.
    """
    errors = {}
    for seed in range(CONVERSATION_COUNT):
        placement = "inline" if seed % 2 else "hoist"
        request = generate_request(seed, api, has_tools=has_tools)
        request["model"] = f"{model}-inline" if seed % 2 else model
        prompt = fetch_prompt(api, request)
        if not isinstance(prompt, str):
            errors[seed] = f"HTTP {prompt.status_code}: {prompt.text[-200:]}"
        elif error := find_prompt_error(request, prompt, placement):
            errors[seed] = error
    return errors


def compare_conversions(fetch_prompt, server, url, api, model="m"):
    """Yield the real prompt and our emulation's, for each random conversation.

    A rejection is given as None.
    """
    session = _create_session(url, model, api)
    for seed in range(CONVERSATION_COUNT):
        request = generate_request(seed, api) | {"model": model}
        prompts = (
            fetch_prompt(api, request),
            run_blocking(server.render_request(session, request)),
        )
        yield tuple(prompt if isinstance(prompt, str) else None for prompt in prompts)


def search_policy_twice(fetch_prompt, server, url, api, model="m"):
    """Return the policies from searches on the real prompts, and on our emulation's."""
    session = _create_session(url, model, api)
    server = run_blocking(server.fetch_configuration(session))

    def render_real_prompt(request):
        prompt = fetch_prompt(api, request | {"model": model})
        return prompt if isinstance(prompt, str) else Rejection("")

    def render_emulated_prompt(request):
        return run_blocking(server.render_request(session, request))

    return [
        run_blocking(
            search_policy(make_batch_renderer(render), server.base_policy, api)
        ).policy
        for render in (render_real_prompt, render_emulated_prompt)
    ]


def _create_session(url, model, api):
    credentials = ProbeCredentials(tuple(AUTH_HEADERS.items()))
    return ProbeSession(
        BlockingSender(send_probe), url, model, api, credentials, timeout_seconds=300
    )
