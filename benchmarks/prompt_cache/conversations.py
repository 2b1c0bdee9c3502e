"""Agent sessions in the request shapes of Codex 0.182 and Claude Code 2.1.

A session is a list of requests, each of which extends the one before it. Every text
that must reach the model starts with a unique marker.
"""

import json
import re
from itertools import count
from typing import NamedTuple

from ..bodies import BodyGenerator

MARKER_PATTERN = re.compile(r"MARK-\w+-\d+")
_STEPS_PER_TASK = 5  # Four tool calls, then the answer.
_TOOL_SCHEMA = {
    "type": "object",
    "properties": {"cmd": {"type": "string", "description": "A shell command."}},
    "required": ["cmd"],
}
_TOOL_NAMES = ("shell", "search", "edit")


class Step(NamedTuple):
    """One request's new input, and the model's response to that request.

    Attributes:
        task: A new user message, or None if the input is the last call's result.
        instruction: A late instruction that is added to this request, or None.
        text: The assistant's text, or None.
        call_id: The id of the assistant's tool call, or None if it ends the task.
    """

    task: str | None
    instruction: str | None
    reasoning: str | None
    text: str | None
    call_id: str | None
    arguments: dict
    result: str


class TextGenerator:
    def __init__(self, seed):
        self._generator = BodyGenerator(seed)
        self._numbers = count()

    def generate_text(self, size):
        return self._generator.generate_text(size).strip()

    def generate_marked_text(self, kind, size):
        return f"MARK-{kind}-{next(self._numbers)} {self.generate_text(size)}"


def generate_steps(turn_count, *, seed, has_reasoning, has_call_text):
    """Return the system prompt and `turn_count` steps.

    An instruction arrives with each task, and after the second result of each task.
    """
    generator = TextGenerator(seed)
    system_prompt = generator.generate_marked_text("system", 2500)
    steps = []
    for index in range(turn_count):
        position = index % _STEPS_PER_TASK
        is_answer = position == _STEPS_PER_TASK - 1
        task = generator.generate_marked_text("user", 150)
        instruction = generator.generate_marked_text("instruction", 120)
        reasoning = generator.generate_text(150)
        text = generator.generate_marked_text("assistant", 80)
        steps.append(
            Step(
                task=task if position == 0 else None,
                instruction=instruction if position in (0, 2) else None,
                reasoning=reasoning if has_reasoning else None,
                text=text if is_answer or (has_call_text and position == 0) else None,
                call_id=None if is_answer else f"call_{index:024}",
                arguments={"cmd": f"cat module_{index}.py"},
                result=generator.generate_marked_text("result", 300),
            )
        )
    return system_prompt, steps


def remove_instructions(steps):
    return [step._replace(instruction=None) for step in steps]


def build_codex_session(model, system_prompt, steps):
    """Return Responses requests. An instruction precedes the user message."""
    items = [
        _build_codex_message("developer", system_prompt),
        _build_codex_message("developer", "MARK-skills-0", "MARK-permissions-0"),
        _build_codex_message("user", "MARK-environment-0"),
    ]
    tools = [
        {"type": "function", "name": name, "description": f"Run {name}."}
        | {"strict": False, "parameters": _TOOL_SCHEMA}
        for name in _TOOL_NAMES
    ]
    requests = []
    for index, step in enumerate(steps):
        if step.instruction and index:  # The first request has its two leading ones.
            items.append(_build_codex_message("developer", step.instruction))
        if step.task:
            items.append(_build_codex_message("user", step.task))
        requests.append(
            {
                "model": model,
                "input": list(items),
                "tools": tools,
                "tool_choice": "auto",
                "parallel_tool_calls": True,
                "store": False,
                "max_output_tokens": 1,
            }
        )
        items += _build_codex_output(index, step)
    return requests


def _build_codex_message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": role, "content": content}


def _build_codex_output(index, step):
    items = []
    if step.reasoning:
        content = [{"type": "reasoning_text", "text": step.reasoning}]
        items.append(
            {"type": "reasoning", "id": f"rs_{index}", "summary": []}
            | {"content": content, "encrypted_content": ""}
        )
    if step.text:
        content = [{"type": "output_text", "text": step.text, "annotations": []}]
        items.append(
            {"type": "message", "id": f"msg_{index}", "status": "completed"}
            | {"role": "assistant", "content": content}
        )
    if step.call_id:
        call_fields = {"call_id": step.call_id}
        items += [
            {"type": "function_call", "id": f"fc_{index}", "status": "completed"}
            | call_fields
            | {"name": "shell", "arguments": json.dumps(step.arguments)},
            {"type": "function_call_output", "output": step.result} | call_fields,
        ]
    return items


def build_claude_session(model, system_prompt, steps):
    """Return Messages requests. An instruction follows the user message."""
    billing_line = "x-anthropic-billing-header: cc_version=2.1.361.da3;"
    system = [
        {"type": "text", "text": billing_line},
        {"type": "text", "text": system_prompt, "cache_control": {"type": "ephemeral"}},
    ]
    tools = [
        {"name": name, "description": f"Run {name}.", "input_schema": _TOOL_SCHEMA}
        for name in _TOOL_NAMES
    ]
    messages = []
    requests = []
    for step in steps:
        if step.task:
            messages.append({"role": "user", "content": step.task})
        if step.instruction:
            messages.append({"role": "system", "content": step.instruction})
        requests.append(
            {
                "model": model,
                "system": system,
                "messages": _add_cache_breakpoint(messages),
                "tools": tools,
                "max_tokens": 1,
            }
        )
        messages += _build_claude_output(step)
    return requests


def _add_cache_breakpoint(messages):
    """Mark the last block, as Claude Code does. The mark moves in each request."""
    *earlier_messages, last_message = messages
    content = last_message["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    last_block = content[-1] | {"cache_control": {"type": "ephemeral"}}
    return [*earlier_messages, last_message | {"content": [*content[:-1], last_block]}]


def _build_claude_output(step):
    blocks = []
    if step.reasoning:
        blocks.append({"type": "thinking", "thinking": step.reasoning, "signature": ""})
    if step.text:
        blocks.append({"type": "text", "text": step.text})
    if not step.call_id:
        return [{"role": "assistant", "content": blocks}]
    call = {"type": "tool_use", "id": step.call_id, "name": "shell"}
    result = {"type": "tool_result", "tool_use_id": step.call_id, "is_error": False}
    return [
        {"role": "assistant", "content": [*blocks, call | {"input": step.arguments}]},
        {"role": "user", "content": [result | {"content": step.result}]},
    ]


class Client(NamedTuple):
    api: str
    build_session: object


CLIENTS = {
    "codex": Client("responses", build_codex_session),
    "claude": Client("messages", build_claude_session),
}
