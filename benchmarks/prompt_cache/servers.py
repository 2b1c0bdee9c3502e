"""Gets the prompt that llama.cpp, vLLM or Ollama renders for a request."""

import ast
import re
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import httpx
from tokenizers import Tokenizer

from tests.support.conversations import PATHS
from tests.support.processes import (
    PARTS,
    TEMPLATES,
    Server,
    read_modelfile,
    run_llama_server,
    run_ollama,
    run_vllm,
    wait_until,
)

from .conversations import MARKER_PATTERN

_CONTROL_TOKEN_PATTERN = re.compile(
    r'(<\|[\w"]+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response|bos)>)'
)


class Family(NamedTuple):
    """A model family.

    Attributes:
        template: The name of its Jinja template.
        has_reasoning: Whether its responses include reasoning.
        has_call_text: Whether it writes text beside a tool call.
        ollama_renderer: Its built-in Ollama renderer, if it has one.
        ollama_modelfile: Otherwise, the name of its Modelfile in Unsloth's package.
    """

    template: str
    has_reasoning: bool = True
    has_call_text: bool = True
    ollama_renderer: str = ""
    ollama_modelfile: str = ""


FAMILIES = {
    # Ollama 0.24 has no renderer for Qwen3.8, so Qwen3.5's stands in.
    "qwen3.8": Family("qwen3_8", ollama_renderer="qwen3.5"),
    "llama3.1": Family(
        "llama3_1",
        has_reasoning=False,
        has_call_text=False,
        ollama_modelfile="llama31_ollama",
    ),
    "gpt-oss": Family("gptoss", has_call_text=False, ollama_modelfile="gptoss_ollama"),
    "gemma4": Family("gemma4", ollama_renderer="gemma4"),
}


class Prompt(NamedTuple):
    text: str
    tokens: list[int | str]


class RejectedError(Exception):
    """The server rejected the request."""


class Renderer:
    """Renders requests on `server`, where the model's name is `m`."""

    def __init__(self, server: Server):
        self.server = server
        self._client = httpx.Client(base_url=server.url, timeout=300, verify=False)

    def render_request(self, api, body):
        """Return the Prompt for the JSON bytes `body`, or raise RejectedError."""
        raise NotImplementedError

    def _post_body(self, path, body):
        # llama-server closes some connections that it has promised to keep alive.
        headers = {"content-type": "application/json", "connection": "close"}
        return self._client.post(path, content=body, headers=headers)

    def _wait_for_log_entry(self, pattern, offset):
        """Return group 1 of the first match after byte `offset` that has a marker."""

        def find_entry():
            with self.server.log_path.open("rb") as log_file:
                log_file.seek(offset)
                log = log_file.read().decode(errors="replace")
            return next(filter(MARKER_PATTERN.search, re.findall(pattern, log)), None)

        return wait_until(find_entry)


class LlamaRenderer(Renderer):
    """Reads the converted chat request from the log, and applies the template.

    The context is too small for any prompt, so the server evaluates nothing.
    """

    def render_request(self, api, body):
        offset = self.server.log_path.stat().st_size
        response = self._post_body(PATHS[api], body)
        if "exceed_context_size_error" not in response.text:
            raise RejectedError(response.text)
        chat_request = self._wait_for_log_entry(r"converted request: (.*)\n", offset)
        response = self._post_body("/apply-template", chat_request.encode())
        return tokenize_prompt(response.raise_for_status().json()["prompt"])


class VLLMRenderer(Renderer):
    def render_request(self, api, body):
        response = self._post_body(f"{PATHS[api]}/render", body)
        if response.is_error:
            raise RejectedError(response.text)
        tokens = response.json()["token_ids"]
        response = self._client.post("/detokenize", json={"tokens": tokens})
        return tokenize_prompt(response.raise_for_status().json()["prompt"])


class OllamaRenderer(Renderer):
    """Reads the prompt from the log.

    Ollama cannot render Responses or Messages without running a model, so it runs
    one with zero weights and a single tiny layer.
    """

    def render_request(self, api, body):
        offset = self.server.log_path.stat().st_size
        response = self._post_body(PATHS[api], body)
        if response.is_error:
            raise RejectedError(response.text)
        pattern = r'msg="completion request" prompt=(".*")\n'
        # Go's quoted strings use the same escapes as Python's.
        return tokenize_prompt(
            ast.literal_eval(self._wait_for_log_entry(pattern, offset))
        )


@contextmanager
def open_llama_renderer(family, build="llama"):
    template = TEMPLATES / f"{family.template}.jinja"
    flags = ["-c", "256", "-t", "1", "--reasoning", "auto", "--verbose"]
    with run_llama_server(template, *flags, build=build) as server:
        yield LlamaRenderer(server)


@contextmanager
def open_vllm_renderer(family):
    if family.template == "gptoss":  # vLLM renders gpt-oss with Harmony, not Jinja.
        arguments = ["harmony"]
    else:
        arguments = ["smol", "--chat-template", TEMPLATES / f"{family.template}.jinja"]
        arguments += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    with run_vllm(*arguments, "--max-model-len", "32768", env=env) as server:
        yield VLLMRenderer(server)


@contextmanager
def open_ollama_renderer(family):
    if renderer := family.ollama_renderer:
        modelfile = f"RENDERER {renderer}\nPARSER {renderer}"
    else:
        modelfile = read_modelfile(family.ollama_modelfile)
    modelfile += "\nPARAMETER num_ctx 32768\nPARAMETER num_thread 1"
    with run_ollama(modelfiles={"m": modelfile}, model_file="empty.gguf") as server:
        yield OllamaRenderer(server)


SERVERS = {
    "llama.cpp": open_llama_renderer,
    "vllm": open_vllm_renderer,
    "ollama": open_ollama_renderer,
}


@cache
def _load_tokenizer():
    return Tokenizer.from_file(str(PARTS / "smol/tokenizer.json")).compile()


def tokenize_prompt(text):
    """Tokenize `text` as SmolLM2 does, but with one token for each control token."""
    tokens = []
    for index, part in enumerate(_CONTROL_TOKEN_PATTERN.split(text)):
        tokens += [part] if index % 2 else _load_tokenizer().encode(part).ids
    return Prompt(text, tokens)
