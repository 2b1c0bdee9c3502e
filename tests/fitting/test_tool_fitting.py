"""Templates, rejections and `check` select the repairs of tools and attachments."""

import json

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.learning.synthetic import build_synthetic_request
from devrole_middleware.request import parse_request

from ..support.conversations import APIS, PATHS, encode_json
from ..support.opaque_backend import OpaqueBackend, build_error, run_opaque_backend
from ..support.processes import TEMPLATES, run_cli
from ..support.templates import load_renderer
from ..support.tools import (
    PLAIN_TOOL,
    SCHEMAS,
    build_object,
    build_tool,
    build_tool_request,
    find_case_errors,
    generate_cases,
)
from .learning.test_learner import ROOT_URL, create_client

GEMMA = TEMPLATES / "gemma4_v2.jinja"


def send_to_strict_backend(api, request, rejected_text):
    """Send `request` through the transport, and return the bodies that arrive."""
    backend = OpaqueBackend(lambda messages, tools: json.dumps([messages, tools]))
    backend.intercept = lambda body: (
        build_error(400) if rejected_text in json.dumps(body) else None
    )
    response = create_client(backend).post(
        ROOT_URL + PATHS[api], json=request | {"model": "alias"}
    )
    assert response.status_code == 200
    assert len(backend.requests) <= 30
    return backend.requests


@pytest.mark.parametrize("name", ["gemma4_v2", "gptoss", "qwen3_8"])
def test_fitted_template_renders_every_name_description_and_value(name):
    path = TEMPLATES / f"{name}.jinja"
    policy = Policy.from_template(path)

    def render_request(api, request):
        return load_renderer(path).render_probe(rewrite(request, api, policy))

    assert find_case_errors(render_request, "chat") == {}


def test_template_that_prints_schemas_as_json_gets_no_schema_repair():
    assert (
        "tool-schemas" not in Policy.from_template(TEMPLATES / "qwen3_8.jinja").repairs
    )


@pytest.mark.parametrize("api", APIS)
def test_synthetic_request_has_no_text_of_a_tool_or_an_attachment(api):
    cases = [request for _, request, _ in generate_cases(api)]
    schema = build_object(
        zqa={"$ref": "urn:zqremote", "pattern": "zqb", "title": "zqc", "zqd": 31337},
        zqe={"$ref": "#/$defs/zqf", "type": ["zqg"], "const": {"zqh": 1}},
        zqi={"enum": ["zqj", 31337], "maxLength": 31337, "description": "zqk"},
    )
    schema |= {"$defs": {"zqf": True}, "required": ["zqa"]}
    cases.append(build_tool_request(api, build_tool(schema, "zqname")))
    for request in cases:
        parsed_request = parse_request(encode_json(request), DIALECTS[api])
        text = json.dumps(build_synthetic_request(parsed_request).body)
        assert "zq" not in text and "31337" not in text
    assert '"p1": {"$ref": "#/$defs/p2"' in text


@pytest.mark.parametrize("api", APIS)
def test_only_the_rejected_schema_feature_is_learned(api):
    tools = [
        build_tool(SCHEMAS[name], f"tool_{index}")
        for index, name in enumerate(["unanchored pattern", "reference", "boolean"])
    ]
    request = build_tool_request(api, *tools)
    actual = send_to_strict_backend(api, request, ": true}")[-1]["tools"]
    assert actual[:2] == request["tools"][:2]
    assert '"zqvalue": {}' in json.dumps(actual[2])


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_rejected_tool_choice_is_learned(api):
    request = build_tool_request(api, PLAIN_TOOL, build_tool(build_object(), "price"))
    request |= DIALECTS[api].build_tool_choice("price")
    body = send_to_strict_backend(api, request, '"tool_choice": {')[-1]
    assert (body["tool_choice"], len(body["tools"])) == ("required", 1)


@pytest.mark.parametrize(
    ("api", "case_name", "rejected_type"),
    [
        ("chat", "file", "file"),
        ("responses", "file", "input_file"),
        ("responses", "declaration", "additional_tools"),
        ("responses", "hosted calls", "web_search_call"),
        ("responses", "hosted calls", "local_shell_call"),
        ("messages", "file", "document"),
        ("messages", "search_result", "search_result"),
        ("messages", "tool_reference", "tool_reference"),
        ("messages", "declaration", "tool_addition"),
        ("messages", "hosted calls", "server_tool_use"),
    ],
)
def test_rejected_block_or_item_is_learned(api, case_name, rejected_type):
    cases = {name: (request, words) for name, request, words in generate_cases(api)}
    request, words = cases[case_name]
    body = send_to_strict_backend(api, request, f'"type": "{rejected_type}"')[-1]
    assert [word for word in words if word not in json.dumps(body)] == []


def test_check_lists_the_features_that_token_counts_show_to_be_dropped():
    with run_opaque_backend(OpaqueBackend("gemma4_v2")) as url:
        output = run_cli("check", f"{url}/v1", "--model", "alias").stdout
    [row] = [line for line in output.splitlines() if line.startswith("  tool-schemas")]
    assert "$ref, anyOf" in row and "nested-objects" not in row
    assert "--repair tool-schemas" in output


def test_explain_shows_the_dropped_value_and_the_changed_tool():
    request = build_tool_request("chat", PLAIN_TOOL, build_tool(SCHEMAS["anyOf"], "b"))
    output = run_cli("explain", "--template", GEMMA, stdin=encode_json(request)).stdout
    assert output.count("lacks the") == 1
    assert "As sent, it lacks the tool definition text: zqfast" in output
    assert "repaired: tool-schemas" in output
    tool_lines = output.partition("Tools\n")[2].splitlines()[:3]
    assert [line.split()[0] for line in tool_lines] == ["0", "-", "+"]
