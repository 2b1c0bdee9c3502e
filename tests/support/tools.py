"""Requests whose tools, attachments or hosted calls some backends reject or drop."""

import base64
import json
import re

from devrole_middleware import rewrite
from devrole_middleware.apis import DIALECTS

USER = {"role": "user", "content": "Count the bolts."}
ANSWER = {"role": "assistant", "content": "Done."}
NEXT_USER = {"role": "user", "content": "Count the nuts."}
STRING = {"type": "string", "description": "A text."}


def build_object(**properties):
    return {"type": "object", "properties": properties}


def build_tool(parameters, name="stock", **fields):
    function = {"name": name, "description": "Counts.", "parameters": parameters}
    return {"type": "function", "function": function | fields}


def build_tool_request(api, *tools, messages=(USER,)):
    return DIALECTS[api].from_chat(list(messages), list(tools), 1)


def convert_tool(api, tool):
    return build_tool_request(api, tool)["tools"][0]


def build_enum(*values):
    return {"type": "string", "enum": list(values)}


def build_data_url(data, media_type="text/plain"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def build_file_block(api, data, media_type="text/plain", title="bins.txt"):
    """Return a block that `from_chat` makes a file of, on `api`."""
    url = build_data_url(data, media_type)
    if api != "messages":
        return {"type": "file", "file": {"filename": title, "file_data": url}}
    source = {"type": "base64", "media_type": media_type, "data": url.split(",")[1]}
    return {"type": "document", "title": title, "source": source}


def rewrite_both_forms(request, api, policy):
    """Rewrite `request` as bytes and as objects, and check that the results agree."""
    body = json.dumps(request).encode()
    new_body = rewrite(body, api, policy)
    assert rewrite(new_body, api, policy) == new_body
    assert rewrite(request, api, policy) == json.loads(new_body)
    assert request == json.loads(body)
    return json.loads(new_body)


def list_expected_words(value):
    """List the words that start with `zq`, all of which a prompt must have."""
    return re.findall(r"zq[a-z]+", str(value))


PLAIN_TOOL = build_tool(build_object(item=STRING))
_ADDRESS = build_object(zqcode=STRING | {"description": "zqpostal"})
SCHEMAS = {
    "boolean": build_object(zqkey=STRING, zqvalue=True),
    "empty list of properties": {"type": "object", "properties": []},
    "unanchored pattern": build_object(
        zqnames={"type": "array", "items": STRING | {"pattern": "[^ ]"}}
    ),
    "huge bound": build_object(zqname=STRING | {"maxLength": 2**53 - 1}),
    "type array": build_object(
        finish={"type": ["string", "null"], "enum": ["zqzinc", "zqblack", None]}
    ),
    "anyOf": build_object(speed={"anyOf": [build_enum("zqfast"), {"type": "null"}]}),
    "oneOf": build_object(to={"oneOf": [_ADDRESS, build_object(zqbin=STRING)]}),
    "const": build_object(kind=STRING | {"const": "zqfixed"}),
    "nested": build_object(to=build_object(address=_ADDRESS)),
    "reference": build_object(to={"$ref": "#/$defs/Address"})
    | {"$defs": {"Address": _ADDRESS}},
    "root reference": build_object(zqparts={"type": "array", "items": {"$ref": "#"}}),
    "reserved name": build_object(description=STRING | {"description": "zqfault"}),
}


def build_declaring_request(api):
    """Return a request that declares the tool `zqprice` beside an instruction."""
    tool = convert_tool(api, build_tool(build_object(item=STRING), "zqprice"))
    request = build_tool_request(api, PLAIN_TOOL, messages=[USER, ANSWER])
    entries = [{"role": "system", "content": "zqnotice", "tools": [tool]}]
    if api == "responses":
        entries = [
            {"type": "additional_tools", "role": "developer", "tools": [tool]},
            {"role": "developer", "content": "zqnotice"},
        ]
    elif api == "messages":
        declared_tool = {"type": "tool_definition", "definition": tool}
        addition = {"type": "tool_addition", "tool": declared_tool}
        content = [{"type": "text", "text": "zqnotice"}, addition]
        entries = [{"role": "system", "content": content}]
    request[DIALECTS[api].items_field] += [*entries, NEXT_USER]
    return request


def build_hosted_request(api):
    """Return a history that a hosted model began, on Responses or Messages."""
    request = build_tool_request(api, PLAIN_TOOL)
    if api == "responses":
        search = {"type": "search", "query": "zqquery"}
        shell = {"type": "exec", "command": ["zqcommand"], "env": {}}
        request["input"] += [
            {"type": "web_search_call", "id": "ws_1", "action": search},
            {"type": "local_shell_call", "call_id": "abcDEF123", "action": shell},
            {"type": "local_shell_call_output", "id": "abcDEF123", "output": "zqout"},
            NEXT_USER,
        ]
        return request
    page = {"type": "web_search_result", "title": "zqtitle", "encrypted_content": "AA"}
    call = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1"}
    blocks = [call | {"input": {"query": "zqquery"}}, result | {"content": [page]}]
    request["messages"] += [{"role": "assistant", "content": blocks}, NEXT_USER]
    return request


def generate_cases(api):
    """Yield the name of each case for `api`, its request, and its prompt's words."""
    requests = {
        name: build_tool_request(api, build_tool(schema))
        for name, schema in SCHEMAS.items()
    }
    requests["null description"] = build_tool_request(
        api, build_tool(build_object(zqitem=STRING), description=None)
    )
    requests["declaration"] = build_declaring_request(api)
    if api in ("responses", "messages"):
        requests["hosted calls"] = build_hosted_request(api)
    if api == "messages":
        texts = [{"type": "text", "text": "zqfound"}]
        blocks = [
            {"type": "search_result", "source": "a", "title": "b", "content": texts},
            {"type": "tool_reference", "tool_name": "zqloaded"},
        ]
        for block in blocks:
            call = {"type": "tool_use", "id": "abcDEF123", "name": "stock", "input": {}}
            result = {"type": "tool_result", "tool_use_id": "abcDEF123"}
            request = requests[block["type"]] = build_tool_request(api, PLAIN_TOOL)
            request["messages"] += [
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [result | {"content": [block]}]},
            ]
    for name, request in requests.items():
        yield name, request, list_expected_words(request)
    if api != "ollama":
        user = USER | {"content": [build_file_block(api, b"zqwashers")]}
        yield "file", build_tool_request(api, messages=[user]), ["zqwashers"]


def find_case_errors(fetch_prompt, api, model="m"):
    """Return the error of each case whose prompt is missing or incomplete, by name."""
    errors = {}
    for name, request, words in generate_cases(api):
        prompt = fetch_prompt(api, request | {"model": model})
        if not isinstance(prompt, str):
            errors[name] = f"HTTP {prompt.status_code}: {prompt.text[-200:]}"
        elif missing_words := [word for word in words if word not in prompt]:
            errors[name] = f"lacks {missing_words}"
    return errors
