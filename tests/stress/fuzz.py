"""Coverage-guided fuzzing of the rewrite and of learning. Run: make fuzz

The arguments are libFuzzer's. An input is a header, which selects the check, the API
and the policy, followed by a body.
"""

import json
import logging
import random
import re
import struct
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import httpx2

with atheris.instrument_imports(include=["devrole_middleware"]):
    from devrole_middleware import DevRoleTransport, Policy, rewrite
    from devrole_middleware.policy import REPAIR_NAMES

from ..support.conversations import (
    APIS,
    PATHS,
    build_request,
    encode_json,
    get_items_field,
)
from ..support.faulty_histories import build_faulty_steps
from ..support.opaque_backend import REJECTION_FORMATS, OpaqueBackend
from ..support.strategies import TOP_FIELDS
from .json_mutation import list_slots, mutate_json

HEADER = struct.Struct("<BBBQ")  # check, API, variant, bit mask of repairs
POLICY_FIELDS = [
    {"placement": placement, "system_role": system_role, "alternate": alternate}
    for placement, system_role, alternate in product(
        ("hoist", "inline", "hoist-only", "hoist-all", "rename", "keep"),
        (True, False),
        (True, False),
    )
]
MAX_SYNTHETIC_REQUESTS = 40
REJECTION_STATUSES = (200, 400, 404, 422, 500)
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
CALL_ITEM_TYPES = (
    *("function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)
SECRET = "SECRET"
REAL_REQUEST_FIELD = b'"is_real_request"'


def select_item(items, index):
    return items[index % len(items)]


def decode_json(data):
    # int() limits the number of digits, and the rewrite does not.
    return json.loads(data.decode("utf-8-sig", "surrogateescape"), parse_int=float)


def post_body(api, body, handle_request, **options):
    """Post `body` through a new transport, and return the response."""
    transport = DevRoleTransport(httpx2.MockTransport(handle_request), **options)
    request = httpx2.Request("POST", f"http://localhost{PATHS[api]}", content=body)
    response = transport.handle_request(request)
    response.read()
    return response


def has_valid_content_types(request, api):
    """Return whether `api` allows the type of each turn's and instruction's content."""
    content_type = str | None if api == "ollama" else str | list | None
    system_prompt = request.get("instructions" if api == "responses" else "system")
    if api == "messages" and isinstance(system_prompt, list):
        is_valid = "tool_result" not in json.dumps(system_prompt)
    else:
        is_valid = isinstance(system_prompt, str | None)
    return is_valid and all(
        isinstance(item.get("content"), content_type) or item.get("role") == "tool"
        for item in request[get_items_field(api)]
        if isinstance(item, dict)
    )


def is_well_formed(item):
    """Return whether `item` meets the repairs' precondition for a fixed point."""
    if not isinstance(item, dict):
        return False
    if re.search("[\udc80-\udcff]", "".join(item)):  # a field name is not UTF-8
        return False
    item_type = item.get("type", "message")
    if item_type in CALL_ITEM_TYPES:
        return isinstance(item.get("call_id"), str) and bool(item["call_id"])
    has_nested_result = any(
        key == "content"
        and container is not item
        and "tool_result" in json.dumps(container[key])
        for container, key in list_slots(item)
    )
    if item_type == "message":
        return item.get("role") in ROLES and not has_nested_result
    return item_type in ("additional_tools", "reasoning")


def check_rewrite(api, variant, repair_mask, body):
    """The result is JSON and a fixed point, and the transport sends the same JSON."""
    repairs = {name for bit, name in enumerate(REPAIR_NAMES) if repair_mask >> bit & 1}
    fields = select_item(POLICY_FIELDS, variant)
    effort_levels = {"low", "xhigh"} if repair_mask >> 63 else set()
    policy = Policy(**fields, repairs=repairs, effort_levels=effort_levels)
    result = rewrite(body, api, policy)
    if result == body:
        return
    decode_json(result)
    request = decode_json(body)
    items = request.get(get_items_field(api))
    is_exempt = isinstance(items, list) and (
        (repairs and not all(map(is_well_formed, items)))
        or ((repairs or policy.alternate) and not has_valid_content_types(request, api))
    )
    if not is_exempt:
        assert rewrite(result, api, policy) == result, (api, policy)

    def echo_body(request):
        return httpx2.Response(200, content=request.read())

    response = post_body(api, body, echo_body, policy=policy, fit=False)
    assert decode_json(response.content) == decode_json(result)


def check_rejected_request(api, variant, repair_mask, body):
    """Learning from any request stays in its budget, and resends no client text."""
    backend = OpaqueBackend(select_item(("gemma3", "mistral_nemo"), variant))
    synthetic_requests = []

    def reject_real_request(request):
        if request.url.path != PATHS[api]:
            return httpx2.Response(404)
        data = request.read()
        if REAL_REQUEST_FIELD in data:
            return httpx2.Response(400, json={"error": "Rejected."})
        synthetic_requests.append(json.loads(data) | {"model": ""})
        try:
            response = backend.handle_request(PATHS[api], data)
        except Exception:  # The fake backend does not validate its input.
            return httpx2.Response(500)
        return httpx2.Response(response.status, content=response.body)

    post_body(api, b"{%b:1,%b" % (REAL_REQUEST_FIELD, body[1:]), reject_real_request)
    assert len(synthetic_requests) <= MAX_SYNTHETIC_REQUESTS
    assert SECRET not in json.dumps(synthetic_requests)


def check_backend_response(api, variant, repair_mask, body):
    """If a backend gives `body` to every request, the client gets those bytes."""
    status = select_item(REJECTION_STATUSES, variant)
    is_streamed = bool(repair_mask & 1)
    headers = {"content-type": "text/event-stream"} if is_streamed else {}
    request_body = encode_json(build_request("UDU", api, stream=is_streamed))

    def send_response(request):
        return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(body))

    response = post_body(api, request_body, send_response)
    assert (response.status_code, response.content) == (status, body)


# The rewrite is by far the cheapest check, and has the most code behind it.
CHECKS = (check_rejected_request, check_backend_response, *[check_rewrite] * 6)


def check_input(data):
    if len(data) < HEADER.size:
        return
    check_index, api_index, variant, repair_mask = HEADER.unpack_from(data)
    check = select_item(CHECKS, check_index)
    check(select_item(APIS, api_index), variant, repair_mask, data[HEADER.size :])


def mutate_input(data, max_size, seed):
    """Mutate the structure of the body half of the time, and otherwise the bytes."""
    rng = random.Random(seed)
    if rng.random() < 0.5:
        with suppress(ValueError, RecursionError):
            value = json.loads(data[HEADER.size :])
            mutate_json(value, rng)
            return (data[: HEADER.size] + encode_json(value))[:max_size]
    return atheris.Mutate(data, max_size)


def generate_seed_requests(api, rng):
    for role_sequence in ("SDUDU", "XLBKPSTNTIAD", "EAUCOTKBWUAACN", "KI"):
        yield build_request(role_sequence, api, **rng.choice(TOP_FIELDS[api]))
    request = build_request("SU", api, reasoning_effort="high")
    request[get_items_field(api)] += build_faulty_steps(api, 0)
    yield request


def generate_seed_inputs():
    rng = random.Random(0)
    for api_index, api in enumerate(APIS):
        for variant in range(len(POLICY_FIELDS)):
            for request in generate_seed_requests(api, rng):
                body = encode_json(request)
                repair_mask = rng.choice([0, rng.getrandbits(64), 2**64 - 1])
                yield HEADER.pack(2, api_index, variant, repair_mask) + body
        for variant, request in enumerate(generate_seed_requests(api, rng)):
            body = encode_json(request).replace(b'"<', f'"{SECRET}<'.encode())
            yield HEADER.pack(0, api_index, variant, 0) + body
        for build_rejection in REJECTION_FORMATS.values():
            for is_streamed in (False, True):
                response = build_rejection("Roles must alternate.", is_streamed)
                variant = REJECTION_STATUSES.index(response.status)
                yield HEADER.pack(1, api_index, variant, is_streamed) + response.body


def main():
    logging.disable()
    with TemporaryDirectory() as corpus_directory:
        for index, data in enumerate(generate_seed_inputs()):
            Path(corpus_directory, str(index)).write_bytes(data)
        atheris.Setup(
            [*sys.argv, corpus_directory], check_input, custom_mutator=mutate_input
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
