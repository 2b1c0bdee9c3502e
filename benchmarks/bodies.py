"""Request bodies to time. Their text is Python source, as coding agents send it."""

import base64
import gzip
import json
import random
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import orjson

from tests.support.conversations import get_items_field


class Sample(NamedTuple):
    """A request body for `api`, whose Content-Encoding is `encoding`."""

    api: str
    body: bytes
    encoding: str = ""


@cache
def _load_corpus():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(errors="ignore") for path in paths)


class BodyGenerator:
    """Builds random requests. Each `size` is a mean number of characters."""

    def __init__(self, seed):
        self._random = random.Random(seed)

    def generate_text(self, size):
        corpus = _load_corpus()
        start = self._random.randrange(len(corpus) - 2 * size)
        return corpus[start : start + round(size * self._random.uniform(0.5, 1.5))]

    def build_message(self, role, size):
        return {"role": role, "content": self.generate_text(size)}

    def build_tool_step(self, api, call_id, size):
        """Return the items of one tool call and its result."""
        arguments = {"cmd": self.generate_text(80)}
        output = self.generate_text(size)
        function = {"name": "shell", "arguments": json.dumps(arguments)}
        if api == "responses":
            return [
                {"type": "function_call", "call_id": call_id, **function},
                {"type": "function_call_output", "call_id": call_id, "output": output},
            ]
        if api == "messages":
            call = {"type": "tool_use", "id": call_id, "name": "shell"}
            result = {"type": "tool_result", "tool_use_id": call_id, "content": output}
            return [
                {"role": "assistant", "content": [call | {"input": arguments}]},
                {"role": "user", "content": [result]},
            ]
        if api == "ollama":
            function["arguments"] = arguments
        calls = [{"id": call_id, "type": "function", "function": function}]
        return [
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "tool_call_id": call_id, "content": output},
        ]

    def build_agent_request(
        self,
        api="chat",
        *,
        step_count=100,
        result_size=3000,
        instruction_interval=25,
        tool_count=20,
    ):
        """Return a tool loop with an instruction every `instruction_interval` steps.

        An interval of 0 gives no late instruction.
        """
        items = [self.build_message("user", 500)]
        instruction_role = "system"
        if api != "messages":
            items.insert(0, self.build_message("system", 12000))
            instruction_role = "developer"
        for step in range(step_count):
            items += self.build_tool_step(api, f"call{step:05}", result_size)
            if _is_instruction_due(step, instruction_interval):
                items.append(self.build_message(instruction_role, 400))
        properties = {
            name: {"type": "string", "description": self.generate_text(60)}
            for name in "abcdef"
        }
        tools = [
            {
                "name": f"t{index}",
                "description": self.generate_text(300),
                "parameters": {"type": "object", "properties": properties},
            }
            for index in range(tool_count)
        ]
        return {
            "model": "m",
            get_items_field(api): items,
            "tools": tools,
            "store": False,
            "stream": True,
        }

    def build_chat_request(self, turn_count, *, instruction_interval):
        """Return short alternating turns, some replaced by developer messages."""
        roles = [("user", "assistant")[index % 2] for index in range(turn_count)]
        for index in range(turn_count):
            if _is_instruction_due(index, instruction_interval):
                roles[index] = "developer"
        messages = [self.build_message(role, 80) for role in [*roles, "user"]]
        return {"model": "m", "messages": messages}

    def build_image_request(self, size):
        """Return a request with a base64 image of `size` characters."""
        data = base64.b64encode(self._random.randbytes(size * 3 // 4)).decode()
        image_url = {"url": f"data:image/png;base64,{data}"}
        content = [{"type": "image_url", "image_url": image_url}]
        messages = [
            {"role": "user", "content": content},
            self.build_message("developer", 50),
            self.build_message("user", 50),
        ]
        return {"model": "m", "messages": messages}


def _is_instruction_due(index, interval):
    return interval and index % interval == interval // 2


def encode_sample(request, api="chat"):
    return Sample(api, orjson.dumps(request))


def build_small_sample():
    """Return a chat request of three short messages."""
    generator = BodyGenerator(0)
    roles = ("user", "developer", "user")
    messages = [generator.build_message(role, 30) for role in roles]
    return encode_sample({"model": "m", "messages": messages})


def build_typical_samples(seed=1):
    """Return typical bodies of 100 KB to 8 MB, by name."""
    generator = BodyGenerator(seed)
    build_agent_request = generator.build_agent_request
    chinese_request = generator.build_chat_request(100, instruction_interval=100)
    for message in chinese_request["messages"]:
        message["content"] = "请总结这段内容。\n" * 120
    chat_requests = {
        "agent, 100 KB": build_agent_request(step_count=30, result_size=2000),
        "agent, 1 MB": build_agent_request(step_count=250, result_size=3500),
        "nothing to do": build_agent_request(
            step_count=250, result_size=3500, instruction_interval=0
        ),
        "2,000 turns": generator.build_chat_request(2000, instruction_interval=200),
        "Chinese": chinese_request,
        "8 MB image": generator.build_image_request(8 << 20),
    }
    samples = {name: encode_sample(request) for name, request in chat_requests.items()}
    for api in ("responses", "messages"):
        samples[api.title()] = encode_sample(build_agent_request(api), api)
    return samples


def build_atypical_samples(seed=1):
    """Return an agent's chat request in less common encodings and shapes, by name."""
    generator = BodyGenerator(seed)
    request = generator.build_agent_request()

    def map_messages(transform):
        return request | {"messages": list(map(transform, request["messages"]))}

    def add_accents(message):
        return message | {"content": message["content"].replace("e", "é")}

    def convert_to_blocks(message):
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def reverse_fields(message):
        return dict(reversed(message.items()))

    def add_unknown_field(message):
        return message | {"x_trace": 1}

    return {
        "pretty-printed": Sample("chat", json.dumps(request, indent=2).encode()),
        "\\u escapes": Sample("chat", json.dumps(map_messages(add_accents)).encode()),
        "role last": encode_sample(map_messages(reverse_fields)),
        "block lists": encode_sample(map_messages(convert_to_blocks)),
        "unknown fields": encode_sample(
            map_messages(add_unknown_field) | {"x_vendor": {"a": 1.5}}
        ),
        "300 tools": encode_sample(
            generator.build_agent_request(step_count=20, tool_count=300)
        ),
        "developer every step": encode_sample(
            generator.build_agent_request(instruction_interval=1)
        ),
        "gzip": Sample("chat", gzip.compress(orjson.dumps(request)), "gzip"),
    }


def build_client_samples(seed=1, *, step_count=100):
    """Return a request in Codex's shape and one in Claude Code's, by client name."""
    generator = BodyGenerator(seed)
    codex_request = generator.build_agent_request("responses", step_count=step_count)
    tools = codex_request.pop("tools")
    tools_item = {"type": "additional_tools", "role": "developer", "tools": tools}
    codex_request["input"].insert(0, tools_item)

    claude_request = generator.build_agent_request(
        "messages", step_count=step_count, instruction_interval=1
    )
    claude_request["system"] = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358.abc;"},
        {
            "type": "text",
            "text": generator.generate_text(12000),
            "cache_control": {"type": "ephemeral"},
        },
    ]
    return {
        "Codex": encode_sample(codex_request, "responses"),
        "Claude Code": encode_sample(claude_request, "messages"),
    }


def interrupt_one_call(sample):
    """Replace a tool result of `sample` with a user turn, as an interrupt does."""
    request = orjson.loads(sample.body)
    items = request[get_items_field(sample.api)]
    _, index = (i for i, item in enumerate(items) if "call00009" in str(item))
    items[index] = {"role": "user", "content": "Stop."}
    return encode_sample(request, sample.api)
