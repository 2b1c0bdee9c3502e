"""Builds tool histories with defects for every API, and flattens requests."""

import json
import random
from dataclasses import dataclass, field

from devrole_middleware.apis import DIALECTS

from .conversations import get_items_field, get_text

IMAGE_DATA = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAA"
    "AABJRU5ErkJggg=="
)
IMAGE = {
    "type": "image_url",
    "image_url": {"url": f"data:image/png;base64,{IMAGE_DATA}"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "Look up a key.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "The key."}},
                "required": ["key"],
            },
        },
    }
]


def build_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def build_call(call_id, arguments='{"key": "k"}', name="lookup"):
    """Build an element of `tool_calls`. A `call_id` of None is omitted."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id, **call}


def build_calls(*calls, content="", **fields):
    """Build an assistant message. Each of `calls` is an id or a whole call."""
    calls = [call if isinstance(call, dict) else build_call(call) for call in calls]
    return build_message("assistant", content, tool_calls=calls, **fields)


def build_result(call_id, content, **fields):
    result = build_message("tool", content, **fields)
    return result if call_id is None else result | {"tool_call_id": call_id}


def convert_history(messages, api, *, merges_user_messages=False):
    """Build the request for the chat `messages` in the format of `api`.

    Args:
        merges_user_messages: On Messages, put adjacent results and texts in one item.
    """
    request = DIALECTS[api].from_chat(messages, TOOLS, 1)
    if api == "messages" and merges_user_messages:
        items = []
        for item in request["messages"]:
            if items and items[-1]["role"] == item["role"] == "user":
                items[-1] = build_message(
                    "user", _to_blocks(items[-1]) + _to_blocks(item)
                )
            else:
                items.append(item)
        request["messages"] = items
    return request


def flatten_history(request, api):
    """List `(kind, call id, text)` for each text, reasoning, call and result."""
    parts = []
    for item in request[get_items_field(api)]:
        item_type = item.get("type", "message")
        if item_type == "function_call":
            parts.append(("call", item.get("call_id"), item["arguments"]))
        elif item_type == "function_call_output":
            parts.append(
                ("result", item.get("call_id"), _format_content(item["output"]))
            )
        elif item_type == "reasoning":
            parts.append(("reasoning", None, get_text(item.get("content"))))
        else:
            parts += _flatten_message(item)
    return parts


def format_history(request, api):
    """Format `request` on one line, without the arguments of its calls."""
    return " | ".join(
        f"call {call_id}" if kind == "call" else f"{kind}{_format_id(call_id)}: {text}"
        for kind, call_id, text in flatten_history(request, api)
    ).replace("\n\n", "+")


def _format_id(call_id):
    return f" {call_id}" if call_id else ""


def _flatten_message(message):
    role = message["role"]
    content = message.get("content")
    images = "(image)" * len(message.get("images", ()))
    if role == "tool":
        return [
            ("result", message.get("tool_call_id"), _format_content(content) + images)
        ]
    parts = [
        ("reasoning", None, message[name])
        for name in ("reasoning_content", "reasoning", "thinking")
        if message.get(name)
    ]
    for block in _to_blocks(message) or [{"type": "text", "text": ""}] * bool(images):
        if block["type"] == "tool_use":
            parts.append(("call", block.get("id"), _format_arguments(block["input"])))
        elif block["type"] == "tool_result":
            text = _format_content(block.get("content"))
            parts.append(("result", block.get("tool_use_id"), text))
        elif block["type"] == "thinking":
            parts.append(("reasoning", None, block["thinking"]))
        else:
            parts.append((role, None, _format_content([block]) + images))
    for call in message.get("tool_calls") or ():
        arguments = _format_arguments(call["function"]["arguments"])
        parts.append(("call", call.get("id"), arguments))
    return parts


def _to_blocks(message):
    content = message.get("content") or []
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _format_content(content):
    if not isinstance(content, list):
        return content or ""
    return "".join(block.get("text", "(image)") for block in content)


def _format_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


@dataclass
class HistoryGenerator:
    """Generates a seeded history in which every text is a unique marker.

    The arguments of a call contain `<C7>`, and its results `<T7a>` and `<T7b>`. A late
    result is `<L7>`, and an orphan `<O8>`.

    Attributes:
        has_defects: False for a history that every API's specification allows.
    """

    seed: int
    has_defects: bool = True
    messages: list = field(default_factory=list)

    def __post_init__(self):
        self._random = random.Random(self.seed)
        self._marker_count = 0
        self._unanswered_calls = []
        self.messages.append(build_message("user", self._create_marker("U")))

    def add_exchanges(self, count):
        """Append `count` turns of the model with their replies; return the history."""
        for _ in range(count):
            self._add_exchange()
        return list(self.messages)

    def _add_exchange(self):
        call_count = self._random.choice([0, 1, 1, 2, 3])
        fields = {}
        if self._draw_boolean(0.3, is_defect=False):
            fields["reasoning_content"] = self._create_marker("R")
        has_text = not call_count or self._draw_boolean(0.4, is_defect=False)
        text = self._create_marker("A") if has_text else ""
        # Without distinct ids, only the order says which call a result answers.
        is_ambiguous = self._draw_boolean(0.2)
        shared_id = self._random.choice([None, "call_0"])
        calls = []
        replies = []
        late_results = self._unanswered_calls[-1:] if self._draw_boolean(0.3) else []
        del self._unanswered_calls[len(self._unanswered_calls) - len(late_results) :]
        for _ in range(call_count):
            marker = self._create_marker("C")
            number = marker[2:-1]
            call_id = shared_id if is_ambiguous else self._create_call_id(number)
            calls.append(build_call(call_id, self._create_arguments(marker)))
            if not is_ambiguous and self._draw_boolean(0.2):
                self._unanswered_calls.append(build_result(call_id, f"<L{number}>"))
                continue
            replies.append(self._create_result(call_id, f"<T{number}a>"))
            if not is_ambiguous and self._draw_boolean(0.1):
                replies.append(self._create_result(call_id, f"<T{number}b>"))
        if calls:
            self.messages.append(build_calls(*calls, content=text, **fields))
        else:
            self.messages.append(build_message("assistant", text, **fields))

        if not is_ambiguous:
            replies += late_results
            if self._draw_boolean(0.1):
                replies.append(build_result("lost00000", self._create_marker("O")))
        if not replies or self._draw_boolean(0.3, is_defect=False):
            replies.append(build_message("user", self._create_marker("U")))
        if self._draw_boolean(0.3, is_defect=False):
            replies.append(build_message("system", self._create_marker("S")))
        if not is_ambiguous and self._draw_boolean(0.4):
            self._random.shuffle(replies)
        self.messages += replies

    def _draw_boolean(self, probability, *, is_defect=True):
        return self._random.random() < probability and (
            self.has_defects or not is_defect
        )

    def _create_marker(self, code):
        self._marker_count += 1
        return f"<{code}{self._marker_count}>"

    def _create_call_id(self, number):
        return f"call_{number:x>24}" if self._draw_boolean(0.5) else f"call{number:0>5}"

    def _create_arguments(self, marker):
        arguments = json.dumps({"key": marker})
        if not self._draw_boolean(0.3):
            return arguments
        return self._random.choice(
            [arguments[:-2], json.dumps(arguments), f'["{marker}"]']
        )

    def _create_result(self, call_id, marker):
        if not self._draw_boolean(0.3):
            return build_result(call_id, marker)
        blocks = [{"type": "text", "text": marker}]
        return build_result(call_id, blocks + [IMAGE] * self._draw_boolean(0.5))
