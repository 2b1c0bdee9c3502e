"""A mock model whose completion is the prompt that Qwen3.8's template renders."""

from importlib.metadata import distribution
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

_SOURCE = (
    distribution("trl").locate_file("trl/chat_templates/qwen3_8.jinja").read_text()
)
_TEMPLATE = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True
).from_string(_SOURCE)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


def create_completion(request: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Return the response body and status for the Chat Completions `request`."""
    try:
        prompt = _TEMPLATE.render(
            messages=request["messages"],
            add_generation_prompt=True,
            enable_thinking=False,
            raise_exception=_raise_template_error,
        )
    except TemplateError as error:
        return {"error": {"message": str(error), "type": "invalid_request_error"}}, 400
    choice = {
        "index": 0,
        "finish_reason": "stop",
        "message": {"role": "assistant", "content": prompt},
    }
    return {
        "object": "chat.completion",
        "model": request["model"],
        "choices": [choice],
    }, 200
