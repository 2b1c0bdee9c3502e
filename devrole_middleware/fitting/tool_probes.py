"""The probes that show which tool definitions and attachments a backend supports."""

import re
from functools import cache
from typing import Any

from ..apis import DIALECTS, Json
from ..repairs.schemas import MAX_SAFE_INTEGER, MIN_LARGE_COUNT
from .probes import (
    DEFINITION_CODE,
    TOOL_NAME,
    TOOLS,
    Probe,
    build_call_id,
    build_calls,
    build_marker,
    build_message,
)

type ProbeGroup = dict[str, Probe]  # by the change that may fix each one

UNANCHORED_PATTERN = "[a-z]"
EXTENDED_PATTERN = r"^(?!x)[\w-]+\d$"
TEXT_FILE = {"file_data": "data:text/plain;base64,U3Vubnku"}
HOSTED_CALL_ITEM = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "weather"},
}

_PDF_BASE64 = "JVBERi0xLjQK"
_BOUND = 73519
_USER = build_message(0, "U")
_ANSWER = build_message(3, "A")
_NEXT_USER = build_message(5, "U")
_FIRST_MARKER = build_marker(1, DEFINITION_CODE)
_SECOND_MARKER = build_marker(2, DEFINITION_CODE)
_STRING = {"type": "string", "description": "A text."}


def _build_object(**properties: Any) -> Json:
    return {"type": "object", "properties": properties}


def _build_field(field_type: Any, **keywords: Any) -> Json:
    return {"type": field_type, "description": "A value.", **keywords}


def _build_enum(marker: str) -> Json:
    return _build_field("string", enum=[marker])


def _build_described(marker: str) -> Json:
    return {"type": "string", "description": marker}


def _build_strings(**keywords: Any) -> Json:
    """Build a schema with an array of strings that have `keywords`.

    llama.cpp's grammar for some templates ignores a top-level string's keywords.
    """
    return _build_object(a=_build_field("array", items=_STRING | keywords))


def _build_tool(name: str, parameters: Any, **fields: Any) -> Json:
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function | fields}


# llama.cpp rejects the first ones, so a search that halves the list skips the others.
_REJECTED_SCHEMAS = {
    "boolean-schemas": _build_object(a=True, b=_build_field("array", items=True)),
    "invalid-keywords": _build_object(
        a=_build_field("object", properties=[], required=None),
        b=_STRING | {"required": True},
    ),
    "unresolved-references": _build_object(
        a=_build_field("array", items={"$ref": "#"})
    ),
    "overflowing-counts": _build_strings(maxLength=MAX_SAFE_INTEGER),
    "unanchored-patterns": _build_strings(pattern=UNANCHORED_PATTERN),
    "extended-patterns": _build_strings(pattern=EXTENDED_PATTERN),
    "null-in-enum": _build_object(a=_build_field("string", enum=["a", None])),
    "large-counts": _build_strings(minLength=MIN_LARGE_COUNT + 1),
    "missing-descriptions": _build_object(a={"type": "string"}),
    "missing-parameters": {},
    "missing-items": _build_object(a=_build_field("array")),
}
_DROPPED_SCHEMAS = {
    "$ref": _build_object(a={"$ref": "#/$defs/Item", "description": "A value."})
    | {"$defs": {"Item": _build_enum(_FIRST_MARKER)}},
    "anyOf": _build_object(
        a={
            "anyOf": [_build_enum(_FIRST_MARKER), {"type": "null"}],
            "description": "A value.",
        }
    ),
    "oneOf": _build_object(
        a={
            "oneOf": [
                _build_object(b=_build_described(_FIRST_MARKER)),
                _build_object(c=_build_described(_SECOND_MARKER)),
            ],
            "description": "A value.",
        }
    ),
    "const": _build_object(a=_build_field("string", const=_FIRST_MARKER)),
    "enum": _build_object(a=_build_enum(_FIRST_MARKER)),
    "type-arrays": _build_object(
        a=_build_field(["string", "null"], enum=[_FIRST_MARKER])
    ),
    "nested-objects": _build_object(
        a=_build_field(
            "object",
            **_build_object(
                b=_build_field("object") | _build_object(c=_build_enum(_FIRST_MARKER)),
                d=_build_described(_SECOND_MARKER),
            ),
        )
    ),
    "array-items": _build_object(
        a=_build_field("array", items=_build_enum(_FIRST_MARKER)),
        b=_build_field(
            "array", items=_build_object(c=_build_described(_SECOND_MARKER))
        ),
    ),
    "other-subschemas": _build_object(
        a=_build_field("string", allOf=[_build_enum(_FIRST_MARKER)]),
        b=_build_field("object", additionalProperties=_build_enum(_SECOND_MARKER)),
    ),
    "root-composition": _build_object(a=_STRING)
    | {"anyOf": [_build_object(b=_build_described(_FIRST_MARKER))]},
    "reserved-names": _build_object(
        type=_build_described(_FIRST_MARKER),
        description=_build_described(_SECOND_MARKER),
    ),
    "bounds": _build_object(a=_build_field("integer", maximum=_BOUND)),
}
# What a marker cannot show. Ollama prints the definitions, but no reference to one.
_TEXT_BY_FEATURE = {"$ref": "$defs/Item", "bounds": str(_BOUND)}


def _build_schema_probes(schemas: dict[str, Json]) -> ProbeGroup:
    probes = {}
    for feature, schema in schemas.items():
        tool = _build_tool(re.sub(r"\W", "_", f"tool_{feature}"), schema)
        if feature == "invalid-keywords":
            tool["function"]["description"] = None
        elif feature == "missing-descriptions":
            del tool["function"]["description"]
        elif feature == "missing-parameters":
            del tool["function"]["parameters"]
        probes[feature] = Probe([_USER], [tool], is_combinable=True)
        if feature in _TEXT_BY_FEATURE:
            probes[feature] = _require_match(
                probes[feature], re.escape(_TEXT_BY_FEATURE[feature])
            )
    return probes


def _require_match(probe: Probe, pattern: str) -> Probe:
    return probe._replace(verify_prompt=lambda prompt: bool(re.search(pattern, prompt)))


def _build_block_probe(block: Json, *apis: str) -> Probe:
    """Attach `block` to a user turn that is not the last one."""
    user = _USER | {"content": [{"type": "text", "text": _USER["content"]}, block]}
    return Probe([user, _ANSWER, _NEXT_USER], apis=apis, is_combinable=True)


def _build_attachment_probes(api: str) -> ProbeGroup:
    marker = build_marker(1, "U")
    if api != "messages":
        pdf_file = {"file_data": f"data:application/pdf;base64,{_PDF_BASE64}"}
        probes = {}
        for feature, file in (("document", TEXT_FILE), ("binary-files", pdf_file)):
            block = {"type": "file", "file": {"filename": marker, **file}}
            probes[feature] = _build_block_probe(block, "chat", "responses")
        return probes
    text_source = {"type": "text", "media_type": "text/plain", "data": marker}
    pdf_source = {
        "type": "base64",
        "media_type": "application/pdf",
        "data": _PDF_BASE64,
    }
    search_result = {
        "type": "search_result",
        "source": "Almanac",
        "title": "Rain",
        "content": [{"type": "text", "text": marker}],
    }
    return {
        "document": _build_block_probe({"type": "document", "source": text_source}),
        "search_result": _build_block_probe(search_result),
        "binary-files": _build_block_probe(
            {"type": "document", "title": marker, "source": pdf_source}
        ),
    }


def _build_reference_probe() -> Probe:
    """Build a probe for `tool_reference`, whose tool must be printed after the call."""
    content = [{"type": "tool_reference", "tool_name": _FIRST_MARKER}]
    call_id = build_call_id(1)
    result = build_message(2, "T", tool_call_id=call_id, content=content)
    tool = _build_tool(_FIRST_MARKER, _build_object(a=_STRING), defer_loading=True)
    probe = Probe([_USER, build_calls(call_id), result], [*TOOLS, tool], ("messages",))
    pattern = f"(?s){_USER['content']}.*{TOOL_NAME}.*{_FIRST_MARKER}"
    return _require_match(probe, pattern)


def build_declaration(api: str, tool: Json) -> Json:
    """Build the entry of a conversation that declares the chat `tool`."""
    [definition] = DIALECTS[api].from_chat([], [tool], 1)["tools"]
    if api == "responses":
        return {"type": "additional_tools", "role": "developer", "tools": [definition]}
    if api != "messages":
        return {"role": "system", "tools": [definition]}
    declared_tool = {"type": "tool_definition", "definition": definition}
    return {
        "role": "system",
        "content": [{"type": "tool_addition", "tool": declared_tool}],
    }


def _build_hosted_call_probe(api: str) -> Probe:
    marker = build_marker(1, "A")
    if api == "responses":
        item = HOSTED_CALL_ITEM | {"action": {"type": "search", "query": marker}}
        return Probe([_USER, item, _ANSWER, _NEXT_USER], is_combinable=True)
    # Ollama converts a web search, but drops the results of the other hosted tools.
    call = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution"}
    result = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1"}
    output = {"stdout": marker, "stderr": "", "return_code": 0, "content": []}
    blocks = [
        call | {"input": {"code": "print(1)"}},
        result | {"content": {"type": "code_execution_result", **output}},
        {"type": "text", "text": _ANSWER["content"]},
    ]
    messages = [_USER, _ANSWER | {"content": blocks}, _NEXT_USER]
    return Probe(messages, apis=("messages",), is_combinable=True)


def _build_hosted_tool_probe(api: str) -> Probe:
    tool = {"type": "web_search"}
    if api == "messages":
        tool = {"type": "web_search_20250305", "name": "web_search"}
    tools = [*DIALECTS[api].from_chat([], TOOLS, 1)["tools"], tool]
    return Probe(
        [_USER], TOOLS, ("responses", "messages"), request_fields={"tools": tools}
    )


@cache
def build_probe_groups(api: str) -> list[ProbeGroup]:
    """List the groups of probes for `api`. The probes of a group share one request."""
    declared_tool = _build_tool(
        "declared", _build_object(a=_STRING), description=_FIRST_MARKER
    )
    messages = [_USER, _ANSWER, build_declaration(api, declared_tool), _NEXT_USER]
    choice_fields = DIALECTS[api].build_tool_choice(TOOL_NAME)
    choice_probe = Probe([_USER], TOOLS, request_fields=choice_fields)
    return [
        _build_schema_probes(_REJECTED_SCHEMAS) | {"tool-choice": choice_probe},
        _build_schema_probes(_DROPPED_SCHEMAS),
        {"tool-declarations": Probe(messages, TOOLS, is_combinable=True)},
        {"hosted-tools": _build_hosted_tool_probe(api)},
        {"hosted-history": _build_hosted_call_probe(api)},
        _build_attachment_probes(api),
        {"tool_reference": _build_reference_probe()},
    ]
