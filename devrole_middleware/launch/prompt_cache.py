"""Selects the settings that keep an agent's prompt a prefix of its next one."""

from msgspec import Struct

from .models import Model, is_proprietary_model
from .upstream_client import UpstreamClient

# Both settings lengthen the prompt. In a smaller context the agent would compact its
# history sooner, which invalidates the whole cache.
MIN_CONTEXT_SIZE = 65_536

# One switch, under the names that Qwen, Gemma and LFM, GLM, and Nemotron give it.
PRESERVE_REASONING_ARGUMENTS = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}

_REASONING = "The user needs the time, so I will call the tool."
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "get_time", "arguments": "{}"},
}
# Gemma 4 preserves only the reasoning of a turn that has a call.
_MESSAGES = [
    {"role": "user", "content": "What time is it?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning": _REASONING,  # vLLM
        "reasoning_content": _REASONING,  # llama.cpp
        "tool_calls": [_CALL],
    },
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "12:00"},
    {"role": "assistant", "content": "It is noon."},
    {"role": "user", "content": "Thank you."},
]


class _Rendering(Struct):
    prompt: str = ""  # llama.cpp
    count: int = 0  # vLLM


def has_large_context(model: Model) -> bool:
    """Return whether `model` can afford the longer prompts of these settings."""
    return (model.context_size or 0) >= MIN_CONTEXT_SIZE


def should_preload_tools(model: Model) -> bool:
    """Return whether an agent should declare all of its tools in its first request.

    Templates render tools first. Anthropic's API renders a deferred one in place.
    """
    return has_large_context(model) and not is_proprietary_model(model.name)


async def probe_reasoning_switch(client: UpstreamClient, model: Model) -> bool:
    """Return whether PRESERVE_REASONING_ARGUMENTS should be added to each request.

    That is so if they add old reasoning to a prompt, and the server has no switch of
    its own. llama.cpp's `preserve_reasoning` is off only if its user turned it off.
    """
    if not model.render_path:
        return False
    sizes = []
    for arguments in ({}, {"preserve_reasoning": True}, PRESERVE_REASONING_ARGUMENTS):
        body = {
            "model": model.name,
            "messages": _MESSAGES,
            "chat_template_kwargs": arguments,
        }
        rendering = await client.fetch_json(model.render_path, _Rendering, body=body)
        if rendering is None:
            return False
        sizes.append(rendering.count or len(rendering.prompt))
    default_size, server_switch_size, template_switch_size = sizes
    return default_size == server_switch_size < template_switch_size
