"""A long tool loop, whose prompt shows what a policy costs the backend."""

from devrole_middleware.apis import DIALECTS

from .histories import TOOLS, build_calls, build_message, build_result

STEP_COUNT = 20
# The added texts and their tags take up to a fifth of the plain prompt.
MAX_SIZE_RATIO = 1.25
# Each template with the text that once made it print the tools at every step.
LOOP_CASES = [
    ("mistral_nemo", "call text"),
    ("mistral_nemo", "separate call text"),
    ("mistral_7b_v0_3", "call text"),
    ("muse_glimmer", "reminders"),
]

_TOOL_MARKER = "Reads a value."
_FUNCTION = TOOLS[0]["function"] | {"description": _TOOL_MARKER + " word" * 1000}


def build_loop_request(api, feature=None):
    """Build the loop's last request. The plain loop has no `feature`."""
    messages = [build_message("user", "Fix the bug.")]
    for step in range(STEP_COUNT):
        call_id, text = f"call{step:05}", f"<A{step}>"
        if feature == "separate call text":
            messages.append(build_message("assistant", text))
        call_text = text if feature == "call text" else ""
        messages.append(build_calls(call_id, content=call_text))
        messages.append(build_result(call_id, "line " * 40))
        if feature == "reminders":
            messages.append(build_message("system", text))
    tools = [{"type": "function", "function": _FUNCTION}]
    return DIALECTS[api].from_chat(messages, tools, 1) | {"model": "m"}


def check_loop_prompt(prompt, plain_prompt):
    """Assert that `prompt` has each text and the tools once, within the size limit."""
    assert [prompt.count(f"<A{step}>") for step in range(STEP_COUNT)] == [
        1
    ] * STEP_COUNT
    assert prompt.count(_TOOL_MARKER) == 1
    assert len(prompt) <= MAX_SIZE_RATIO * len(plain_prompt)
