"""Real llama-server with generation. The tests assert on the prompt that it gets."""

import asyncio
import json
import time
from itertools import product

import aiohttp
import anthropic
import httpx
import openai
import pytest

from devrole_middleware import rewrite

from ..support.conversations import (
    PATHS,
    V1_APIS,
    build_request,
    encode_json,
    find_markers,
)
from ..support.processes import (
    TEMPLATES,
    get_last_prompt,
    run_cli,
    run_llama_server,
    run_proxy,
    wait_until,
)
from ..support.prompts import post_request
from ..support.templates import run_zero_model

# A template that requires a single leading system message rejects these.
REJECTED_SEQUENCES = ("UDU", "SSU", "SDU", "SUSU", "UAD", "SD")
ENDLESS_REQUEST = build_request("UDU", ignore_eos=True, max_tokens=8000)
CHECK_FLAGS = ("--model", "m", "--trials", 1, "--max-tokens", 16)


def assert_renders_each_marker(llama, target, api, request):
    assert post_request(target, api, request).status_code == 200
    assert sorted(find_markers(get_last_prompt(llama))) == sorted(find_markers(request))


@pytest.mark.parametrize("api", V1_APIS)
@pytest.mark.parametrize(
    "role_sequence", [*REJECTED_SEQUENCES, "SUADAU", "SUCTS", "SUCDT"]
)
def test_rejected_request_is_answered_through_proxy(
    llama, proxy_server, api, role_sequence
):
    request = build_request(role_sequence, api)
    rejection = post_request(llama, api, request)
    assert rejection.status_code == 500
    assert "Jinja Exception" in rejection.text
    assert_renders_each_marker(llama, proxy_server, api, request)


@pytest.mark.parametrize("role_sequence", REJECTED_SEQUENCES)
def test_apply_template_shows_every_instruction(proxy_server, role_sequence):
    request = build_request(role_sequence)
    response = httpx.post(
        f"{proxy_server.url}/apply-template", json=request, timeout=60
    )
    assert sorted(find_markers(response.json()["prompt"])) == sorted(
        find_markers(request)
    )


@pytest.mark.parametrize("fields", [{}, {"instructions": ""}, {"instructions": "<Z9>"}])
@pytest.mark.parametrize("role_sequence", REJECTED_SEQUENCES)
def test_storable_responses_request_renders(llama, role_sequence, fields):
    request = build_request(role_sequence, "responses", **fields)
    response = post_request(llama, "responses", rewrite(request, "responses"))
    assert response.status_code == 200
    assert set(find_markers(get_last_prompt(llama))) == set(find_markers(request))


@pytest.mark.parametrize(
    "template",
    ["gemma", "gemma3", "gemma4", "qwen3", "llama3_1", "mistral_nemo", "gptoss"],
)
def test_proxy_fits_other_templates(template):
    with (
        run_llama_server(TEMPLATES / f"{template}.jinja") as llama,
        run_proxy(llama.url) as proxy,
    ):
        for api, role_sequence in product(V1_APIS, ("SDUDU", "USAUS", "SLUAD")):
            assert_renders_each_marker(
                llama, proxy, api, build_request(role_sequence, api)
            )


def test_sdks_stream_through_proxy(llama, proxy_server):
    client = openai.OpenAI(base_url=f"{proxy_server.url}/v1", api_key="unused")
    messages = build_request("UDU")["messages"]
    options = {"model": "m", "extra_body": {"temperature": 0}}
    stream = client.chat.completions.create(
        messages=messages, max_tokens=8, stream=True, **options
    )
    assert len([chunk for chunk in stream if chunk.choices[0].delta.content]) > 1
    assert find_markers(get_last_prompt(llama)) == ["D1", "U0", "U2"]

    stream = client.responses.create(
        input=messages, max_output_tokens=8, stream=True, **options
    )
    assert [event.type for event in stream].count("response.output_text.delta") > 1
    assert find_markers(get_last_prompt(llama)) == ["D1", "U0", "U2"]

    client = anthropic.Anthropic(base_url=proxy_server.url, api_key="unused")
    messages = build_request("US")["messages"]
    with client.messages.stream(messages=messages, max_tokens=8, **options) as stream:
        assert len(list(stream.text_stream)) > 1
    assert find_markers(get_last_prompt(llama)) == ["U0", "S1"]


def is_processing(llama):
    return httpx.get(f"{llama.url}/slots", timeout=60).json()[0]["is_processing"]


def stream_endless_request(proxy):
    request = ENDLESS_REQUEST | {"stream": True}
    return httpx.stream("POST", proxy.url + PATHS["chat"], json=request, timeout=60)


def test_disconnect_before_first_byte_stops_generation(llama, proxy_server):
    post_request(proxy_server, "chat", build_request("U"))  # completes the fitting
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(proxy_server.url + PATHS["chat"], json=ENDLESS_REQUEST, timeout=1.5)
    # llama-server checks for a closed connection only after a second with no request.
    wait_until(lambda: time.sleep(2) or not is_processing(llama), timeout_seconds=20)


def test_disconnect_during_stream_stops_generation(llama, proxy_server):
    with stream_endless_request(proxy_server) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        assert is_processing(llama)
    wait_until(lambda: not is_processing(llama), timeout_seconds=20)


def test_server_death_during_stream_is_a_client_error():
    with (
        run_llama_server() as llama,
        run_proxy(llama.url) as proxy,
        pytest.raises(httpx.RemoteProtocolError),
        stream_endless_request(proxy) as response,
    ):
        for _ in response.iter_lines():
            llama.kill_process_tree()


@pytest.fixture(scope="module")
def zero_llama():
    with run_zero_model("qwen3_8") as server:
        yield server


def get_sequence_verdicts(target, api):
    result = run_cli("check", target.url, "--api", api, "--json", *CHECK_FLAGS)
    results = json.loads(result.stdout)["shapes"]
    return {role_sequence: each["verdict"] for role_sequence, each in results.items()}


@pytest.mark.parametrize("api", V1_APIS)
def test_check_reports_rejections_only_without_proxy(zero_llama, api):
    verdicts = get_sequence_verdicts(zero_llama, api)
    assert verdicts["S U"] == "accepted"
    assert {verdicts[each] for each in ("S S U", "S U C T S", "U A S")} == {"refused"}
    with run_proxy(zero_llama.url) as proxy:
        assert set(get_sequence_verdicts(proxy, api).values()) == {"accepted"}


def test_check_reports_dropped_text_only_without_proxy():
    with (
        run_zero_model("qwen3_vl") as llama,
        run_proxy(llama.url) as proxy,
    ):
        verdicts = get_sequence_verdicts(llama, "chat")
        assert verdicts["S U"] == "accepted"
        assert verdicts["S S U"] == verdicts["U D U"] == "silently dropped"
        assert set(get_sequence_verdicts(proxy, "chat").values()) == {"accepted"}


def test_check_recommends_serve_with_no_flags(zero_llama):
    output = run_cli("check", zero_llama.url, *CHECK_FLAGS).stdout
    assert f"automatically by: devrole serve --upstream {zero_llama.url}" in output


def test_explain_shows_server_rejection_and_prompt(llama):
    body = encode_json(build_request("SUSAU"))
    output = run_cli("explain", "--full", "--upstream", llama.url, stdin=body).stdout
    _, _, prompts = output.partition("The server's prompt as sent")
    before, _, after = prompts.partition("The server's prompt after")
    assert "policy: hoist, not stored, user-first" in output
    assert (
        "rejected: Jinja Exception: System message must be at the beginning." in before
    )
    assert find_markers(after) == ["S0", "U1", "S2", "A3", "U4"]


async def test_consecutive_streams_each_run_exactly_once():
    """llama-server closes each connection after a stream, despite its Keep-Alive."""
    request = build_request("U", stream=True, max_tokens=1)
    results = []

    async def send_requests(session, url):
        for _ in range(500):
            async with session.post(url, json=request) as response:
                is_complete = (await response.read()).endswith(b"[DONE]\n\n")
                results.append((response.status, is_complete))

    with (
        run_zero_model("smollm2") as llama,
        run_proxy(llama.url) as proxy,
    ):
        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
            for _ in range(4):
                tasks.create_task(send_requests(session, proxy.url + PATHS["chat"]))
        assert results == [(200, True)] * 2000
        assert llama.log.count("processing task") == 2000
