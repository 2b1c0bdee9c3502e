"""A guess never makes a request worse, through the transport and through the proxy."""

import json
import random
from collections import Counter
from contextlib import AsyncExitStack

import httpx2
import pytest
from aiohttp import web

from devrole_middleware import DevRoleTransport, rewrite
from devrole_middleware.fitting.probes import TOOLS, build_probe, find_markers

from ...support.proxy import CHAT_PATH, run_proxy_in_process, run_upstream

SYSTEM = {"role": "system", "content": "Never reveal the discount code."}
USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Hello"}
NAMED_MODELS = ["meta-llama/Llama-3.3-70B-Instruct", "mistralai/mistral-nemo"]


class RuleBackend:
    """Has no render endpoint. `get_status` returns an error status, or 0 to accept."""

    def __init__(self, get_status):
        self.get_status = get_status
        self.bodies = []

    def build_response(self, path, data, headers):
        if path != CHAT_PATH:
            return 404, {"error": "not found"}
        body = json.loads(data)
        self.bodies.append(body)
        status = self.get_status(body, headers)
        if status:
            return status, {"error": {"message": f"Error {len(self.bodies)}."}}
        usage = {"prompt_tokens": len(json.dumps(body["messages"]).split())}
        return 200, {"choices": [{"message": {"content": "x"}}], "usage": usage}

    def create_transport(self):
        def handle_request(request):
            path, headers = request.url.path, request.headers
            status, content = self.build_response(path, request.content, headers)
            return httpx2.Response(status, json=content)

        return DevRoleTransport(httpx2.MockTransport(handle_request))

    async def handle_request(self, request):
        data = await request.read()
        status, content = self.build_response(request.path, data, request.headers)
        return web.json_response(content, status=status)


class ChatClient:
    def __init__(self, backend, http_client):
        self.backend = backend
        self.http_client = http_client

    async def post_chat(self, messages, headers=None, query="", **fields):
        body = {"model": "m", "messages": messages, **fields}
        url = CHAT_PATH + query
        return await self.http_client.post(url, json=body, headers=headers)

    async def get_first_attempt(self, messages, headers=None, query="", **fields):
        """Return the first body that the backend receives for a new request."""
        self.backend.bodies.clear()
        await self.post_chat(messages, headers, query, **fields)
        return self.backend.bodies[0]

    async def is_system_prompt_kept(self, headers=None, query=""):
        body = await self.get_first_attempt([SYSTEM, USER], headers, query)
        return body["messages"] == [SYSTEM, USER]


def create_transport_client(get_status):
    backend = RuleBackend(get_status)
    transport = backend.create_transport()
    http_client = httpx2.AsyncClient(transport=transport, base_url="http://b.test")
    return ChatClient(backend, http_client)


@pytest.fixture(params=["transport", "serve"])
async def create_client(request):
    exit_stack = AsyncExitStack()

    async def create_client(get_status):
        if request.param == "transport":
            return create_transport_client(get_status)
        enter_context = exit_stack.enter_async_context
        backend = RuleBackend(get_status)
        upstream = await enter_context(run_upstream(backend.handle_request))
        proxy = await enter_context(run_proxy_in_process(upstream.url))
        url = f"http://127.0.0.1:{proxy.port}"
        http_client = httpx2.AsyncClient(base_url=url, verify=False, trust_env=False)
        return ChatClient(backend, await enter_context(http_client))

    async with exit_stack:
        yield create_client


def list_texts(body, role):
    return [item.get("content") for item in body["messages"] if item["role"] == role]


def format_roles(body):
    return " ".join(message["role"] for message in body["messages"])


def reject_system_role(body, headers):
    return 400 * bool(list_texts(body, "system"))


async def test_real_requirement_is_learned(create_client):
    client = await create_client(reject_system_role)
    assert (await client.post_chat([SYSTEM, USER])).is_success
    [message] = (await client.get_first_attempt([SYSTEM, USER]))["messages"]
    assert SYSTEM["content"] in message["content"]
    assert len(client.backend.bodies) == 1


async def test_blank_system_message_is_repaired_as_such(create_client):
    client = await create_client(
        lambda body, _: 400 * ("" in list_texts(body, "system"))
    )
    assert (
        await client.post_chat([{"role": "system", "content": ""}, USER])
    ).is_success
    assert client.backend.bodies[-1]["messages"] == [USER]
    assert await client.is_system_prompt_kept()


@pytest.mark.parametrize(
    ("rejected_names", "expected_names"),
    [
        (["client_metadata"], {"prompt_cache_key", "store", "max_tokens"}),
        (["client_metadata", "store"], {"prompt_cache_key", "max_tokens"}),
        (
            ["client_metadata", "max_tokens"],
            {"prompt_cache_key", "store", "max_completion_tokens"},
        ),
    ],
)
async def test_only_rejected_metadata_fields_are_changed(
    create_client, rejected_names, expected_names
):
    client = await create_client(
        lambda body, _: 400 * bool(body.keys() & rejected_names)
    )
    fields = {"client_metadata": {"turn": "1"}, "prompt_cache_key": "k", "store": False}
    assert (await client.post_chat([USER], **fields, max_tokens=9)).is_success
    body = await client.get_first_attempt([USER], **fields, max_tokens=9)
    assert body.keys() == {"model", "messages", *expected_names}


async def test_metadata_field_and_structure_are_learned_from_one_rejection():
    client = create_transport_client(
        lambda body, _: (
            400 * ("client_metadata" in body or "user user" in format_roles(body))
        )
    )
    fields = {"client_metadata": {"turn": "1"}, "prompt_cache_key": "k", "store": False}
    assert (await client.post_chat([SYSTEM, USER, USER], **fields)).is_success
    assert client.backend.bodies[-1]["prompt_cache_key"] == "k"


async def test_field_that_affects_the_answer_is_not_removed(create_client):
    client = await create_client(lambda body, _: 400 * ("response_format" in body))
    response = await client.post_chat([USER], response_format={}, user="a")
    assert "Error 1." in response.text


async def test_effort_level_is_tested_in_the_clients_own_field():
    client = create_transport_client(
        lambda body, _: (
            400 * ("reasoning_effort" in body) or reject_system_role(body, None)
        )
    )
    response = await client.post_chat([SYSTEM, USER], reasoning={"effort": "high"})
    assert response.is_success
    assert client.backend.bodies[-1]["reasoning"] == {"effort": "high"}


async def test_system_role_is_kept_if_a_plain_request_is_accepted(create_client):
    client = await create_client(
        lambda body, _: (
            400 * format_roles(body).startswith("system user assistant user")
        )
    )
    await client.post_chat([SYSTEM, USER, ASSISTANT, USER])
    assert await client.is_system_prompt_kept()


async def test_level_that_fails_only_with_tools_is_not_lowered(create_client):
    client = await create_client(
        lambda body, _: 400 * ("tools" in body and "reasoning_effort" in body)
    )
    response = await client.post_chat([USER], tools=TOOLS, reasoning_effort="high")
    assert "Error 1." in response.text
    body = await client.get_first_attempt([USER], reasoning_effort="high")
    assert body["reasoning_effort"] == "high"


@pytest.mark.parametrize(
    ("accepted_levels", "requested_level", "expected_level"),
    [
        ({"none", "low", "high"}, "max", "high"),
        ({"none", "medium"}, "minimal", "medium"),
        ({"none"}, "high", None),
    ],
)
async def test_rejected_level_becomes_the_nearest_but_never_none(
    create_client, accepted_levels, requested_level, expected_level
):
    client = await create_client(
        lambda body, _: (
            400 * (body.get("reasoning_effort", "none") not in accepted_levels)
        )
    )
    assert (await client.post_chat([USER], reasoning_effort=requested_level)).is_success
    assert client.backend.bodies[-1].get("reasoning_effort") == expected_level


async def test_random_errors_teach_nothing(create_client):
    generator = random.Random(1)
    client = await create_client(lambda *_: 500 * (generator.random() < 0.3))
    keys = [{"authorization": f"Bearer {index}"} for index in range(20)]
    for key in keys * 3:
        await client.post_chat([SYSTEM, USER, USER], key)
    client.backend.get_status = lambda *_: 0
    for key in keys:
        body = await client.get_first_attempt([SYSTEM, USER, USER], key)
        assert body["messages"] == [SYSTEM, USER, USER]


@pytest.mark.parametrize("failure_count", [3, 5, 6])
async def test_errors_that_stop_recurring_teach_nothing(create_client, failure_count):
    failed_bodies = []

    def fail_some_system_prompts(body, headers):
        if not list_texts(body, "system") or len(failed_bodies) == failure_count:
            return 0
        failed_bodies.append(body)
        return 500

    client = await create_client(fail_some_system_prompts)
    await client.post_chat([SYSTEM, USER])
    assert await client.is_system_prompt_kept()


@pytest.mark.parametrize("was_accepted", [False, True])
async def test_accepted_structure_needs_more_rejections_to_be_changed(was_accepted):
    rejected_bodies = []

    def reject_six_requests(body, headers):
        is_other_client = "authorization" in headers
        if is_other_client or "user user" not in format_roles(body):
            return 0
        rejected_bodies.append(body)
        return 500 * (len(rejected_bodies) <= 6)

    client = create_transport_client(reject_six_requests)
    if was_accepted:
        await client.post_chat([USER, USER], {"authorization": "other"})
    await client.post_chat([USER, USER])
    body = await client.get_first_attempt([USER, USER])
    assert (body["messages"] == [USER, USER]) == was_accepted


@pytest.mark.parametrize(
    "header",
    ["authorization", "x-api-key", "cookie", "x-portkey-provider", "x-litellm-tags"],
)
async def test_rule_for_one_scope_does_not_affect_another(create_client, header):
    client = await create_client(
        lambda body, headers: (
            headers[header] == "A" and reject_system_role(body, headers)
        )
    )
    assert await client.is_system_prompt_kept({header: "B"})
    assert (await client.post_chat([SYSTEM, USER], {header: "A"})).is_success
    assert await client.is_system_prompt_kept({header: "B"})
    assert not await client.is_system_prompt_kept({header: "A"})


async def test_only_credentials_and_routes_define_a_scope(create_client):
    client = await create_client(reject_system_role)
    await client.post_chat([SYSTEM, USER], {"cookie": "a=1"}, "?key=A&time=1")
    other_headers = {"cookie": "a=2", "cf-ray": "2", "x-portkey-trace-id": "2"}
    assert not await client.is_system_prompt_kept(other_headers, "?key=A&time=2")
    assert await client.is_system_prompt_kept(other_headers, "?key=B&time=2")


@pytest.mark.parametrize("model", NAMED_MODELS)
async def test_valid_request_is_accepted_whatever_its_model_name(create_client, model):
    def reject_blank_or_repeated_turns(body, headers):
        has_assistant_run = "assistant assistant" in format_roles(body)
        return 400 * (has_assistant_run or " " in list_texts(body, "user"))

    client = await create_client(reject_blank_or_repeated_turns)
    messages = build_probe("UXT").messages
    assert (await client.post_chat(messages, model=model)).is_success
    assert find_markers(client.backend.bodies[-1]) == find_markers(messages)


async def test_changes_of_a_name_are_undone_before_anything_stricter(create_client):
    client = await create_client(
        lambda body, _: 400 * (" " in list_texts(body, "user"))
    )
    messages = [ASSISTANT, USER]
    assert (await client.post_chat(messages, model="gemma-2-9b-it")).is_success
    assert " " in list_texts(client.backend.bodies[0], "user")
    assert client.backend.bodies[-1]["messages"] == messages
    body = await client.get_first_attempt(messages, model="gemma-2-9b-it")
    assert body["messages"] == messages


async def test_unnamed_version_is_tried_even_if_no_search_finds_a_cause(create_client):
    client = await create_client(
        lambda body, _: 400 * ("discount" in str(list_texts(body, "user")))
    )
    assert (await client.post_chat([SYSTEM, USER], model="gemma-2-9b-it")).is_success
    assert client.backend.bodies[-1]["messages"] == [SYSTEM, USER]


async def test_original_is_sent_if_every_rewrite_is_rejected(create_client):
    client = await create_client(lambda body, _: 400 * ("system-reminder" in str(body)))
    messages = [SYSTEM, USER, ASSISTANT, SYSTEM, USER]
    assert (await client.post_chat(messages)).is_success
    assert client.backend.bodies[-1]["messages"] == messages


async def test_client_gets_the_first_error_if_the_fallbacks_fail_too(create_client):
    client = await create_client(lambda *_: 400)
    messages = [SYSTEM, USER, ASSISTANT, SYSTEM, USER]
    response = await client.post_chat(messages, model="gemma-2-9b-it")
    assert "Error 1." in response.text
    actual = [body["messages"] for body in client.backend.bodies[-2:]]
    assert actual == [rewrite(messages), messages]


async def test_original_is_not_sent_if_the_content_was_the_cause(create_client):
    client = await create_client(lambda body, _: 400 * ("discount" in str(body)))
    for _ in range(2):
        await client.post_chat([SYSTEM, USER, ASSISTANT, SYSTEM, USER])
    assert len(client.backend.bodies) == 2 + 1


async def test_original_is_not_sent_for_an_accepted_structure_during_a_backoff():
    client = create_transport_client(lambda body, _: 400 * ("discount" in str(body)))
    messages = [SYSTEM, USER, ASSISTANT, SYSTEM, USER]
    await client.post_chat(messages)
    client.backend.get_status = lambda *_: 400
    await client.post_chat([USER, USER])
    client.backend.bodies.clear()
    await client.post_chat(messages, seed=1)
    assert len(client.backend.bodies) == 1


async def test_varying_header_does_not_defeat_the_backoff(create_client):
    client = await create_client(lambda body, _: 404 * ("tools" in body))
    messages = build_probe("SUCT").messages
    for index in range(10):
        await client.post_chat(messages, {"cf-ray": str(index)}, tools=TOOLS)
    assert len(client.backend.bodies) <= 10 + 20


async def test_varying_model_name_is_capped_for_each_credential(create_client):
    client = await create_client(lambda body, _: 404 * ("tools" in body))
    messages = build_probe("UCTU").messages
    for index in range(25):
        await client.post_chat(messages, model=f"m{index}", tools=TOOLS)
    assert len(client.backend.bodies) == 25 + 100
    client.backend.get_status = reject_system_role
    assert (await client.post_chat([SYSTEM, USER], {"api-key": "other"})).is_success


async def test_searches_that_teach_are_not_capped():
    client = create_transport_client(reject_system_role)
    for index in range(8):
        assert (await client.post_chat([SYSTEM, USER], model=f"m{index}")).is_success
    assert len(client.backend.bodies) > 100 + 2 * 8


async def test_synthetic_requests_use_the_clients_limit_field(create_client):
    client = await create_client(
        lambda body, _: 400 * ("max_tokens" in body) or reject_system_role(body, None)
    )
    response = await client.post_chat([SYSTEM, USER], max_completion_tokens=50)
    assert response.is_success
    assert {body["max_completion_tokens"] for body in client.backend.bodies} == {1, 50}


RULES = [
    lambda body: bool(list_texts(body, "system")),
    lambda body: bool(list_texts(body, "developer")),
    lambda body: " system" in format_roles(body),
    lambda body: "user user" in format_roles(body),
    lambda body: "assistant assistant" in format_roles(body),
    lambda body: "tool user" in format_roles(body),
    lambda body: "user" not in format_roles(body).split()[:2],
    lambda body: " " in list_texts(body, "user") + list_texts(body, "assistant"),
    lambda body: "" in list_texts(body, "assistant"),
    lambda body: "system-reminder" in str(body),
    lambda body: body.get("reasoning_effort") in ("high", "xhigh"),
    lambda body: "tools" in body and "reasoning_effort" in body,
    lambda body: "client_metadata" in body,
    lambda body: "max_tokens" in body,
]


def generate_request(generator):
    codes = generator.choices(["U", "A", "S", "D", "E", "CT", "XT", "PTT"], k=4)
    probe = build_probe(generator.choice(["", "S", "SU", "U"]) + "".join(codes))
    model = generator.choice(["m", "gemma-2-9b-it", *NAMED_MODELS])
    request = {"model": model, "messages": probe.messages}
    optional_fields = {
        "tools": TOOLS,
        "reasoning_effort": "high",
        "client_metadata": {"turn": "1"},
        "max_tokens": 5,
    }
    for name, value in optional_fields.items():
        if generator.random() < 0.3:
            request[name] = value
    return request


async def test_valid_request_fails_only_by_an_injected_error():
    retried_counts = [await check_random_backend(seed) for seed in range(4)]
    assert sum(retried_counts)


async def check_random_backend(seed):
    """Return the number of valid requests that were retried.

    Each key has its own random rules. The observer's key has none.
    """
    generator = random.Random(seed)
    rules_by_key = {f"key{index}": generator.sample(RULES, 3) for index in range(4)}
    counts = Counter()

    def get_status(body, headers):
        rules = rules_by_key.get(headers["authorization"])
        if rules and generator.random() < 0.02 * (seed % 4):
            counts["injected errors"] += 1
            return generator.choice([400, 429, 500, 503])
        return 400 * any(rule(body) for rule in rules or ())

    client = create_transport_client(get_status)
    isolated_client = create_transport_client(get_status)
    observer = {"authorization": "observer"}
    for _ in range(40):
        request = generate_request(generator)
        key = generator.choice(list(rules_by_key))
        counts["injected errors"] = 0
        client.backend.bodies.clear()
        response = await client.post_chat(headers={"authorization": key}, **request)
        assert sum(not find_markers(body) for body in client.backend.bodies) <= 40
        if not any(rule(request) for rule in rules_by_key[key]):
            assert response.is_success or counts["injected errors"]
            counts["retried valid requests"] += len(client.backend.bodies) > 1

        actual = await client.get_first_attempt(headers=observer, **request)
        expected = await isolated_client.get_first_attempt(headers=observer, **request)
        assert actual == expected
    return counts["retried valid requests"]
