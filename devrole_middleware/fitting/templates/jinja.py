"""Renders conversations in Jinja's sandbox, as an inference server would.

Requires the `templates` extra.
"""

import json
import logging
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from os import PathLike
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...apis import Json
from ...errors import ConfigError
from ...policy import Placement, Policy
from ..blocking import run_blocking
from ..policy_search import search_policy
from ..probe_runner import make_batch_renderer
from ..probes import TOOLS, Rejection, RenderResult
from .sources import Sources, load_templates

_logger = logging.getLogger("devrole_middleware")


class _GenerationTag(Extension):
    """The tag that transformers uses for training masks. It prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _encode_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True,
    lstrip_blocks=True,
    optimized=False,
    extensions=["jinja2.ext.loopcontrols", _GenerationTag],
)
_SANDBOX.filters["tojson"] = _encode_json
_SANDBOX.globals |= {
    "raise_exception": _raise_exception,
    "strftime_now": datetime.now().strftime,
}


def fit_to_template(source: str | PathLike[str], placement: Placement) -> Policy | None:
    """Find the policy for the template at `source`; None if the model has none.

    Raises:
        ConfigError: The template cannot be read, or no policy fits it.
    """
    sources = load_templates(source)
    if sources is None:
        _logger.warning(
            "%a has no Jinja chat template, so the policy is chosen without one",
            str(source),
        )
        return None
    return _fit_to_sources(sources, placement)


@lru_cache(maxsize=32)  # some hosts build the middleware once for each route
def _fit_to_sources(sources: Sources, placement: Placement) -> Policy:
    renderer = TemplateRenderer(sources)
    # Only a server can show that a model accepts no images or no reasoning.
    render = make_batch_renderer(renderer.render_probe)
    result = run_blocking(search_policy(render, Policy(placement), allow_lossy=False))
    if result.error:
        raise ConfigError(f"no policy fits the template: {result.error}")
    return result.policy


class TemplateRenderer:
    """Renders chat conversations with a model's templates."""

    def __init__(self, sources: Sources) -> None:
        self._default_template = _compile_template(sources.default)
        self._tool_template = self._default_template
        if sources.tool_use:
            self._tool_template = _compile_template(sources.tool_use)
        # A server passes a template only the forms of content that it can print.
        text = "say\nthis"  # in the repr of a list, the line break is escaped
        self._supports_strings = self._is_printed(text, text)
        self._supports_blocks = self._is_printed([{"type": "text", "text": text}], text)
        prompt = self._render_messages([{"role": "user", "content": text}])
        self._supports_undefined_tools = isinstance(prompt, str)

    def render_probe(self, request: Json) -> RenderResult:
        """Render the chat `request`, or reject it if any kind of server would."""
        messages = request["messages"]
        tools = request.get("tools", ())
        effort = request.get("reasoning_effort")
        if effort:  # passed as vLLM passes it
            return self._render_messages(
                messages,
                tools=list(tools) or None,
                reasoning_effort=effort,
                enable_thinking=effort != "none",
            )
        if self._supports_undefined_tools and not tools:
            # llama.cpp leaves `tools` undefined where transformers passes None.
            result = self._render_messages(messages)
            if isinstance(result, Rejection):
                return result
        return self.render_conversation(messages, tools)

    def render_conversation(
        self, messages: list[Json], tools: Sequence[Json] = ()
    ) -> RenderResult:
        """Render chat `messages` and `tools` as transformers would."""
        return self._render_messages(messages, tools=list(tools) or None)

    def _render_messages(self, messages: list[Json], **variables: Any) -> RenderResult:
        try:
            messages = [self._prepare_message(message) for message in messages]
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            return Rejection(f"a message is malformed ({error!r})")
        return self._run_template(messages, **variables)

    def _prepare_message(self, message: Json) -> Json:
        content = message.get("content") or ""
        if isinstance(content, str):
            if self._supports_blocks and not self._supports_strings:
                content = [{"type": "text", "text": content}]
        elif not self._supports_blocks:
            content = "\n".join(block["text"] for block in content if "text" in block)
        message = message | {"content": content}
        calls = message.get("tool_calls")
        if calls:
            message["tool_calls"] = [
                call | {"function": _decode_arguments(call["function"])}
                for call in calls
            ]
        return message

    def _is_printed(self, content: Any, text: str) -> bool:
        messages = [{"role": "user", "content": content}]
        prompt = self._run_template(messages, tools=None)
        if isinstance(prompt, Rejection):  # a `tool_use` template requires tools
            prompt = self._run_template(messages, tools=TOOLS)
        return isinstance(prompt, str) and text in prompt

    def _run_template(self, messages: list[Json], **variables: Any) -> RenderResult:
        template = self._default_template
        if variables.get("tools"):
            template = self._tool_template
        try:
            return template.render(
                variables,
                messages=messages,
                add_generation_prompt=True,
                bos_token="<s>",
                eos_token="</s>",
            )
        except Exception as error:  # a template is a program, and may fail in any way
            return Rejection(str(error) or type(error).__name__)


def _compile_template(source: str) -> Template:
    try:
        return _SANDBOX.from_string(source)
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"the template is not valid Jinja: line {error.lineno}: {error.message!r}"
        ) from error
    except (SyntaxError, RecursionError) as error:  # raised by Python's compiler
        raise ConfigError(
            f"the template is not valid Jinja: {error.args[0]!r}"
        ) from error


def _decode_arguments(function: Json) -> Json:
    arguments = function.get("arguments") or "{}"
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return function | {"arguments": arguments}
