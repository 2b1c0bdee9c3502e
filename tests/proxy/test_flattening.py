"""`--flatten-tools`."""

import asyncio
import gzip
import json
import re
from random import Random

import pytest
from aiohttp import web

from devrole_middleware.proxy.flattening import CallRestorer, ToolName

from ..support.conversations import PATHS, encode_json
from ..support.proxy import accept_request
from ..support.scripted_responses import ToolCall, encode_response

PATH = PATHS["responses"]
FLAT_NAME = "mcp__tickets__get"
ORIGINALS = {FLAT_NAME: ToolName("mcp__tickets", "get")}
# The second call is to a plain tool, and its arguments quote a flat name.
CALLS = [
    ToolCall("call_1", FLAT_NAME, '{"id": "é"}'),
    ToolCall("call_2", "shell", f'{{"name": "{FLAT_NAME}"}}'),
]


def build_function(name, **fields):
    return {"type": "function", "name": name, "parameters": {}, **fields}


def build_namespace(name, *tool_names, **fields):
    tools = [build_function(tool_name) for tool_name in tool_names]
    return {"type": "namespace", "name": name, "tools": tools, **fields}


def build_body(*tools, **fields):
    return {"model": "m", "input": "Hi", "tools": list(tools), **fields}


def encode_calls(*, is_streamed):
    return encode_response(
        "responses", CALLS, index=1, input_tokens=1, is_streamed=is_streamed
    )


def restore_names(stream):
    """Return the expected result for the compact JSON in `stream`."""
    return stream.replace(
        b'"name":"mcp__tickets__get"}', b'"name":"get","namespace":"mcp__tickets"}'
    )


def create_handler(body, content_type):
    async def send_body(request):
        return web.Response(body=body, content_type=content_type)

    return send_body


BODY = encode_json(
    build_body(build_function("shell"), build_namespace("mcp__tickets", "get"))
)
STREAM, STREAM_TYPE = encode_calls(is_streamed=True)


@pytest.fixture
async def flatten_request(start_servers):
    proxy, upstream = await start_servers(accept_request, "--flatten-tools")

    async def flatten_request(body):
        response = await proxy.post_body(encode_json(body), PATH)
        assert response.status == 200
        return json.loads(upstream.requests[-1].body)

    return flatten_request


async def test_namespace_becomes_functions_in_place(flatten_request):
    namespace = build_namespace("crm", "find", "add", description="Use ids.")
    namespace["tools"][0]["description"] = "Find one."

    body = await flatten_request(
        build_body(build_function("a"), namespace, {"type": "web_search"})
    )

    assert body["tools"] == [
        build_function("a"),
        build_function("crm__find", description="Use ids.\n\nFind one."),
        build_function("crm__add"),
        {"type": "web_search"},
    ]


async def test_history_and_tool_choice_use_flat_names(flatten_request):
    reference = {"namespace": "crm", "name": "find"}
    call = {"type": "function_call", "call_id": "1", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "x"}
    declaration = {"type": "tool_search_output", "call_id": "2"}
    items = [
        call | reference,
        result | reference,
        call | {"namespace": "removed", "name": "tool"},
        declaration | {"tools": [build_namespace("late", "tool")]},
    ]

    body = await flatten_request(
        build_body(
            build_namespace("crm", "find"),
            input=items,
            tool_choice={"type": "function"} | reference,
        )
    )

    assert body["input"] == [
        call | {"name": "crm__find"},
        result | {"name": "crm__find"},
        call | {"name": "removed__tool"},
        declaration | {"tools": [build_function("late__tool")]},
    ]
    assert body["tool_choice"] == {"type": "function", "name": "crm__find"}


async def test_flat_names_are_valid_unique_and_stable(flatten_request):
    tools = [
        build_namespace("a", "b__c", "d"),
        build_namespace("a__b", "c"),
        build_function("a__d"),
        build_namespace("n" * 70, "search", "t" * 70 + "1", "t" * 70 + "2"),
        build_namespace("é.é", "x y", "x.y"),
        build_namespace("functions", "shell"),
    ]
    call = {"type": "function_call", "namespace": "a__b", "name": "c"}

    first_body = await flatten_request(build_body(*tools))
    second_body = await flatten_request(build_body(*tools, input=[call]))

    names = [tool["name"] for tool in first_body["tools"]]
    assert len(set(names)) == len(names) == 10
    assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert (names[0], names[3], names[9]) == ("a__b__c", "a__d", "shell")
    assert names[4].endswith("__search")
    assert second_body["tools"] == first_body["tools"]
    assert second_body["input"][0]["name"] == names[2]


@pytest.mark.parametrize(
    "tools",
    [None, "namespace", [None, 1], [{"type": "namespace", "name": "a", "tools": [1]}]],
)
async def test_malformed_tools_are_forwarded(flatten_request, tools):
    body = build_body() | {"tools": tools}
    assert await flatten_request(body) == body


async def test_compressed_request_is_flattened(start_servers):
    proxy, upstream = await start_servers(accept_request, "--flatten-tools")

    headers = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    await proxy.post_body(gzip.compress(BODY), PATH, headers=headers)

    [request] = upstream.requests
    assert json.loads(request.body)["tools"][1]["name"] == FLAT_NAME
    assert "content-encoding" not in request.headers
    assert request.headers["accept-encoding"] == "identity"


async def test_unstreamed_response_is_restored(start_servers):
    data, content_type = encode_calls(is_streamed=False)
    expected = json.loads(data)
    expected["tools"] = [build_function(FLAT_NAME)]  # is not a call
    expected["output"][0]["namespace"] = None  # as vLLM writes it
    handler = create_handler(encode_json(expected), content_type)
    proxy, _ = await start_servers(handler, "--flatten-tools")

    response = await proxy.post_body(BODY, PATH)

    expected["output"][0] |= {"name": "get", "namespace": "mcp__tickets"}
    assert json.loads(response.data) == expected


async def test_each_event_is_relayed_before_the_next_is_sent(start_servers):
    events = re.findall(rb"(?s).*?\n\n", STREAM)
    is_received = asyncio.Semaphore(0)

    async def send_events(request):
        response = web.StreamResponse(headers={"Content-Type": STREAM_TYPE})
        await response.prepare(request)
        for event in events:
            await response.write(event)
            await is_received.acquire()
        return response

    proxy, _ = await start_servers(send_events, "--flatten-tools")

    async with proxy.session.post(proxy.url + PATH, data=BODY) as response:
        for event in events:
            assert await response.content.readuntil(b"\n\n") == restore_names(event)
            is_received.release()
        assert await response.content.read() == b""


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_result_does_not_depend_on_chunk_boundaries(line_end):
    stream = b": ping\n\n" + STREAM + b'data: {"name": truncated'
    expected = restore_names(stream).replace(b"\n", line_end)
    assert expected.count(b'"namespace"') == 3
    stream = stream.replace(b"\n", line_end)
    random = Random(1)
    for max_size in (1, 2, 3, 7, 100, 1000, 10_000):
        restorer = CallRestorer(ORIGINALS, is_stream=True)
        output = b""
        offset = 0
        while offset < len(stream):
            end = offset + random.randint(1, max_size)
            output += restorer.convert_chunk(stream[offset:end])
            offset = end
        assert output + restorer.flush_buffer() == expected


def test_event_with_several_data_lines_is_restored():
    event = (
        b'id: 1\ndata:{"type": "response.function_call_arguments.done",\n'
        b'data: "name": "mcp__tickets__get"}\n\n'
    )
    assert CallRestorer(ORIGINALS, is_stream=True).convert_chunk(event) == (
        b'id: 1\ndata: {"type":"response.function_call_arguments.done",'
        b'"name":"get"}\n\n'
    )


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("flags", "body"),
    [
        ([], BODY),
        (["--flatten-tools", "--dry-run"], BODY),
        (
            ["--flatten-tools"],
            json.dumps(build_body(build_function(FLAT_NAME))).encode(),
        ),
    ],
    ids=["no flag", "dry run", "no namespace"],
)
async def test_bytes_are_otherwise_identical(start_servers, flags, body, is_streamed):
    data, content_type = encode_calls(is_streamed=is_streamed)
    proxy, upstream = await start_servers(create_handler(data, content_type), *flags)

    response = await proxy.post_body(body, PATH)

    assert upstream.requests[0].body == body
    assert response.data == data
    assert response.content_length == len(data)
