"""Learning on real servers: two with no render endpoint, and llama.cpp.

Only the prompts matter, so the model of the first two is cut to one layer for speed.
"""

import json
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import httpx
import pytest
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from devrole_middleware import DevRoleTransport, rewrite
from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.probes import (
    TOOLS,
    build_calls,
    build_message,
    build_probe,
    build_probe_request,
    find_markers,
)
from devrole_middleware.fitting.servers.llama_cpp import LlamaCpp

from ..support.processes import (
    PARTS,
    QWEN,
    TEMPLATES,
    find_free_port,
    get_last_prompt,
    run_llama_server,
    run_process,
)

LOG_PROMPTS = Path(__file__).with_name("log_prompts.py")
# The aliases reveal nothing, so only a rejection can teach their policies.
TEMPLATE_BY_MODEL = {
    "alias-1": "gemma3",
    "alias-2": "mistral_nemo",
    "Mistral-Nemo-Instruct-2407": "mistral_nemo",
}
# On an overloaded machine a server can exceed these timeouts.
SERVE_WITH_LONG_TIMEOUTS = """
from devrole_middleware.__main__ import main
from devrole_middleware.fitting.learning import learner
from devrole_middleware.proxy import relay

relay.FIRST_EVENT_TIMEOUT_SECONDS = 600
learner.MAX_SILENCE_SECONDS = learner._REQUEST_TIMEOUT_SECONDS = 600
main()
"""
CALL_ID = "call_9fQ2mX7kLp0aB3cD5eF8gH1j"
TOOL_LOOP = [
    *build_probe("SU").messages,
    build_calls(CALL_ID),
    build_message(3, "T", tool_call_id=CALL_ID),
]


def write_single_layer_gguf(path, template_path):
    reader = gguf.GGUFReader(PARTS / "smol.gguf")
    reader.tensors = [
        tensor for tensor in reader.tensors if not re.match(r"blk\.[1-9]", tensor.name)
    ]
    template = template_path.read_text()
    metadata = {
        "llama.block_count": MetadataDetails(gguf.GGUFValueType.UINT32, 1),
        "tokenizer.chat_template": MetadataDetails(gguf.GGUFValueType.STRING, template),
    }
    copy_with_new_metadata(reader, gguf.GGUFWriter(path, "llama"), metadata, [])


@contextmanager
def run_transformers(directory):
    config = json.loads((PARTS / "smol/config.json").read_text())
    config["num_hidden_layers"] = 1
    for model, template in TEMPLATE_BY_MODEL.items():
        (directory / model).mkdir()
        for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            (directory / model / name).symlink_to(PARTS / "smol" / name)
        (directory / model / "config.json").write_text(json.dumps(config))
        template_path = TEMPLATES / f"{template}.jinja"
        shutil.copy(template_path, directory / model / "chat_template.jinja")
    command = [PARTS / "vllm/bin/python", LOG_PROMPTS, "transformers.cli.transformers"]
    command += ["serve", "--host", "127.0.0.1", "--port", "{port}"]
    command += ["--device", "cpu", "--dtype", "float32"]
    env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with run_process(command, env=env, timeout_seconds=300) as server:
        yield server


@contextmanager
def run_llama_cpp_python(directory):
    models = []
    for model, template in TEMPLATE_BY_MODEL.items():
        path = directory / f"{template}.gguf"
        if not path.exists():
            write_single_layer_gguf(path, TEMPLATES / f"{template}.jinja")
        threads = {"n_threads": 1, "n_threads_batch": 1}
        alias = str(directory / model)
        models.append({"model": str(path), "model_alias": alias, **threads})
    port = find_free_port()
    config_path = directory / "config.json"
    config = {"host": "127.0.0.1", "port": port, "models": models}
    config_path.write_text(json.dumps(config))
    command = [PARTS / "llama-cpp-python/bin/python", LOG_PROMPTS, "llama_cpp.server"]
    with run_process([*command, "--config_file", config_path], port) as server:
        yield server


@pytest.fixture(scope="module", params=[run_transformers, run_llama_cpp_python])
def server_and_directory(request):
    with TemporaryDirectory() as name, request.param(Path(name)) as server:
        yield server, Path(name)


def send_request(url, model, messages, *, is_streamed):
    """Return whether the response contains generated text."""
    tools = TOOLS if any("tool_calls" in each for each in messages) else []
    body = DIALECTS["chat"].from_chat(messages, tools, 2)
    body |= {"model": str(model), "stream": is_streamed, "temperature": 0}
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600)
    return response.status_code == 200 and bool(
        re.search('"finish_reason": ?"', response.text)
    )


def read_logged_prompt(server):
    return json.loads(re.findall("^PROMPT (.*)", server.log, re.MULTILINE)[-1])


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("model", "messages", "is_learned"),
    [
        ("alias-1", build_probe("UDU").messages, True),
        ("alias-2", TOOL_LOOP, True),
        ("Mistral-Nemo-Instruct-2407", TOOL_LOOP, False),
    ],
)
def test_rejected_conversation_is_answered_with_every_text(
    server_and_directory, model, messages, is_learned, is_streamed
):
    server, directory = server_and_directory
    model = directory / model
    hoisted = rewrite(messages)
    assert not send_request(server.url, model, hoisted, is_streamed=is_streamed)
    command = [sys.executable, "-c", SERVE_WITH_LONG_TIMEOUTS]
    command += ["serve", "--upstream", server.url, "--port", "{port}"]
    with run_process(command, health_path="/_devrole/health") as proxy:
        is_answered = send_request(proxy.url, model, messages, is_streamed=is_streamed)
        assert is_answered, proxy.log
        assert ("Learned a policy" in proxy.log) == is_learned
    prompt = read_logged_prompt(server)
    assert sorted(find_markers(prompt)) == sorted(find_markers(messages))


@pytest.fixture(scope="module")
def reasoning_llama():
    with run_llama_server(QWEN, "--reasoning", "on") as server:
        yield server


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_rejection_corrects_an_emulation_that_is_wrong_about_effort(
    reasoning_llama, monkeypatch, caplog, api
):
    """Qwen3.8 rejects `high`, but the probes show that every level is ignored."""
    effort_fields = DIALECTS[api].build_effort_fields("high")
    render_request = LlamaCpp.render_request

    async def render_without_effort(server, session, request):
        fields = {name: request[name] for name in request if name not in effort_fields}
        return await render_request(server, session, fields)

    monkeypatch.setattr(LlamaCpp, "render_request", render_without_effort)
    caplog.set_level("INFO", "devrole_middleware")
    body = build_probe_request("SUASU", api) | effort_fields | {"model": "m"}
    url = reasoning_llama.url + DIALECTS[api].endpoint
    with httpx.Client(transport=DevRoleTransport(), timeout=600) as client:
        assert client.post(url, json=body).is_success, caplog.text

    probed_line, learned_line = caplog.messages
    assert "renders every probe" in probed_line and "effort" not in probed_line
    assert "--effort-levels" in learned_line and "item-types" in learned_line
    prompt = get_last_prompt(reasoning_llama)
    assert "Reasoning effort is set to xhigh" in prompt
    assert find_markers(prompt) == find_markers(build_probe("SUASU").messages)
