"""Builds requests from a role sequence. Each text is a unique marker, such as `<U0>`.

S  system                  D  developer             U  user
K  S with cache_control    L  D with two blocks     B  U with a text block
X  item that adds tools    N  D with null content   W  U with a name
                           I  D with an image

A  assistant               C  one tool call         T  the next tool result
E  empty assistant         P  two tool calls        O  result with no call
"""

import json
import re

from devrole_middleware import rewrite
from devrole_middleware.apis import DIALECTS

APIS = tuple(DIALECTS)
V1_APIS = ("chat", "responses", "messages")  # those that llama.cpp and vLLM serve
PATHS = {api: dialect.endpoint for api, dialect in DIALECTS.items()}
INSTRUCTION_ROLES = ("system", "developer")

_CODES_BY_ROLE = {"system": "SK", "developer": "DLNI", "user": "UBW", "assistant": "AE"}
_ROLE_BY_CODE = {code: role for role, codes in _CODES_BY_ROLE.items() for code in codes}
_IMAGES = {
    "chat": lambda url: {"type": "image_url", "image_url": {"url": url}},
    "responses": lambda url: {"type": "input_image", "image_url": url},
    "messages": lambda url: {"type": "image", "source": {"type": "url", "url": url}},
}
_TOOL_ITEMS = {
    "chat": {"role": "system", "tools": [{"name": "lookup"}]},
    "ollama": {"role": "system", "tools": [{"name": "lookup"}]},
    "responses": {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"name": "lookup"}],
    },
    "messages": {
        "role": "system",
        "content": [{"type": "tool_addition", "name": "lookup"}],
    },
}


def get_items_field(api):
    return DIALECTS[api].items_field


def build_request(role_sequence, api="chat", **fields):
    items = []
    pending_ids = []
    for index, code in enumerate(role_sequence):
        marker = f"{code}{index}"
        if code in "CP":
            ids = [f"call{index:04}{n}" for n in range(1 + (code == "P"))]
            pending_ids += ids
            items += _build_calls(api, ids)
        elif code == "T":
            items.append(_build_result(api, pending_ids.pop(0), f"<{marker}>"))
        elif code == "O":
            items.append(_build_result(api, f"lost{index:05}", f"<{marker}>"))
        elif code == "X":
            items.append(_TOOL_ITEMS[api])
        else:
            label = {"type": "message"} if api == "responses" else {}
            name = {"name": "w"} if code == "W" else {}
            items.append(
                {
                    **label,
                    "role": _ROLE_BY_CODE[code],
                    **_build_content_fields(api, code, marker),
                    **name,
                }
            )
    return {"model": "m", get_items_field(api): items, **fields}


def find_markers(value):
    """List the markers in the prompt or request `value`, in order."""
    return re.findall(
        r"<([A-Z]\d+[ab]?)>", value if isinstance(value, str) else json.dumps(value)
    )


def encode_json(body):
    return json.dumps(body).encode()


def rewrite_json(body, api="chat", policy="hoist"):
    return json.loads(rewrite(encode_json(body), api, policy))


def get_text(content):
    """Concatenate the blocks of `content`, as Qwen's template does."""
    if not isinstance(content, list):
        return content or ""
    return "".join(
        b["text"] if "text" in b else f"({b['type']}|{get_text(b.get('content'))})"
        for b in content
    )


def format_messages(body):
    def format_item(item):
        if isinstance(item, list):
            return [format_item(inner) for inner in item]
        label = (
            item["role"] if item.get("type", "message") == "message" else item["type"]
        )
        return f"{label}: {get_text(item.get('content', item.get('output')))}"

    system_lines = [
        f"[{key}] {get_text(body[key])}"
        for key in ("instructions", "system")
        if key in body
    ]
    return system_lines + [
        format_item(item) for item in body.get("messages") or body.get("input") or ()
    ]


def _build_content_fields(api, code, marker):
    if api != "ollama":
        return {"content": _build_content(api, code, marker)}
    images = {"images": [f"<{marker}b>"]} if code == "I" else {}
    return {
        "content": {"N": None, "E": "", "I": f"<{marker}a>"}.get(code, f"<{marker}>"),
        **images,
    }


def _build_content(api, code, marker):
    def build_block(text, **fields):
        return {
            "type": "input_text" if api == "responses" else "text",
            "text": f"<{text}>",
            **fields,
        }

    return {
        "L": [build_block(f"{marker}a"), build_block(f"{marker}b")],
        "N": None,
        "E": "",
        "I": [build_block(f"{marker}a"), _IMAGES[api](f"<{marker}b>")],
        "K": [build_block(marker, cache_control={"type": "ephemeral"})],
        "B": [build_block(marker)],
    }.get(code, f"<{marker}>")


def _build_calls(api, ids):
    function = {"name": "lookup", "arguments": '{"key": "k"}'}
    if api == "responses":
        return [
            {"type": "function_call", "call_id": call_id, **function} for call_id in ids
        ]
    if api == "messages":
        uses = [
            {"type": "tool_use", "id": call_id, "name": "lookup", "input": {"key": "k"}}
            for call_id in ids
        ]
        return [{"role": "assistant", "content": uses}]
    if api == "ollama":
        function["arguments"] = {"key": "k"}
    calls = [
        {"id": call_id, "type": "function", "function": function} for call_id in ids
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}]


def _build_result(api, call_id, text):
    if api == "responses":
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    if api == "messages":
        return {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": call_id, "content": text}
            ],
        }
    return {"role": "tool", "tool_call_id": call_id, "content": text}
