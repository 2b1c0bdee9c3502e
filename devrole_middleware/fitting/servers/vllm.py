"""vLLM and SGLang, which render to token ids."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar

from ...apis import DIALECTS, Json
from ..backend import HTTPResult, ProbeError
from ..probes import Rejection, RenderResult, build_probe_request
from .base import InferenceServer, list_block_types
from .emulation import ConverterEmulation, join_texts
from .session import (
    EndpointNotFoundError,
    ProbeSession,
    check_response,
    get_field,
    raise_if_transient,
    require_prompt,
)

_COUNT_PATH = "/v1/messages/count_tokens"
_HARMONY_PREFIX = "<|start|>system<|message|>"


class _VllmEmulation(ConverterEmulation):
    """Follows `entrypoints/anthropic/serving.py` and `openai/responses/utils.py`.

    Responses has no token-count route, so its validation is emulated too.
    """

    reasoning_field = "reasoning"
    requires_call_ids = True
    converts_custom_calls = True

    def convert_request(self, request: Json, api: str) -> Json:
        if api == "responses" and isinstance(request["input"], list):
            request = _hoist_additional_tools(request)
        if api != "chat":
            return super().convert_request(request, api)
        # The chat route renames this field, but `/tokenize` does not.
        messages = [dict(message) for message in request["messages"]]
        for message in messages:
            if message.get("reasoning_content"):
                message.setdefault("reasoning", message["reasoning_content"])
        return request | {"messages": messages}

    def append_item(self, messages: list[Json], item: Json) -> None:
        if item.get("encrypted_content"):
            raise ValueError("vLLM rejects encrypted_content")
        if "role" in item and item["content"] is None:
            raise ValueError("vLLM rejects null content")
        if item.get("role") == "assistant" and isinstance(item["content"], list):
            item = item | {"content": self.select_assistant_parts(item["content"])}
        super().append_item(messages, item)

    def select_assistant_parts(self, parts: list[Json]) -> list[Json]:
        return parts[:1]

    def continues_turn(self, turn: Json, field: str) -> bool:
        return field == "tool_calls" or field not in turn


class _HarmonyEmulation(_VllmEmulation):
    """Follows `responses/harmony.py`, vLLM's Responses converter for gpt-oss."""

    joins_texts = True
    converts_custom_calls = False

    def convert_request(self, request: Json, api: str) -> Json:
        for tool in request.get("tools") or ():
            if tool["type"] == "web_search":  # it knows only `web_search_preview`
                raise ValueError("vLLM rejects a web_search tool for gpt-oss")
        return super().convert_request(request, api)

    def append_item(self, messages: list[Json], item: Json) -> None:
        if not isinstance(item.get("output", ""), str):
            raise TypeError("vLLM requires output to be a string")
        if "output" in item and not any(
            call["id"] == item["call_id"]
            for message in messages
            for call in message.get("tool_calls", ())
        ):
            raise ValueError("vLLM requires an output to follow its call")
        super().append_item(messages, item | {"encrypted_content": None})

    def select_assistant_parts(self, parts: list[Json]) -> list[Json]:
        return parts

    def continues_turn(self, turn: Json, field: str) -> bool:
        return False


class _SglangEmulation(ConverterEmulation):
    """Follows `anthropic/serving.py` and `openai/serving_responses.py`."""

    converts_custom_calls = True

    def append_item(self, messages: list[Json], item: Json) -> None:
        if item.get("role") == "developer":
            item = item | {"role": "system"}
        if isinstance(item.get("output"), list):
            item = item | {"output": join_texts(item["output"])}
        super().append_item(messages, item)


@dataclass(frozen=True)
class Vllm(InferenceServer):
    """Renders through the API's `/render` route, or else through `/tokenize`.

    `vllm serve` has the `/render` routes only with `--enable-scale-out`.

    Attributes:
        has_render_route: The session's API has a `/render` route.
        hoists_system_messages: Without that route: the converter does not keep a late
            system message in place.
        uses_harmony: Without that route: the API is Responses and the model is gpt-oss.
    """

    name = "vLLM"
    emulation: ClassVar[ConverterEmulation] = _VllmEmulation()

    has_render_route: bool = False
    hoists_system_messages: bool = False
    uses_harmony: bool = False

    def convert_request(self, request: Json, api: str) -> Json:
        if self.has_render_route:
            return request
        emulation = _HarmonyEmulation() if self.uses_harmony else self.emulation
        payload = emulation.convert_request(request, api)
        if self.hoists_system_messages:
            payload["messages"] = _hoist_system_messages(payload["messages"])
        return payload

    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        if self.has_render_route:
            path = _get_render_path(session.api)
            tokens = await session.fetch_field(path, payload, "token_ids")
        else:
            tokens = await session.fetch_field("/tokenize", payload, "tokens")
        if isinstance(tokens, Rejection):
            return tokens
        response = await detokenize_tokens(session, tokens)
        if check_response(response).status != 200:
            raise ProbeError("/detokenize rejected the server's own tokens")
        # vLLM's field name, then SGLang's.
        text = get_field(response, "prompt") or get_field(response, "text")
        return require_prompt(text)

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        # The first fingerprint is taken before the `/render` routes are found.
        if self.has_render_route:
            return await replace(self, has_render_route=False).fetch_fingerprint(
                session
            )
        return await super().fetch_fingerprint(session)

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        result = await session.send_unchecked(
            _get_render_path(session.api), build_probe_request("SU", session.api)
        )
        raise_if_transient(result)
        if get_field(result, "token_ids"):
            return replace(self, has_render_route=True)
        if session.api == "messages":
            return await self.configure_hoisting(session)
        if session.api == "responses":
            prompt = await self.render_payload(session, build_probe_request("U"))
            return replace(self, uses_harmony=_HARMONY_PREFIX in prompt)
        return self

    async def configure_hoisting(self, session: ProbeSession) -> Vllm:
        """Return a copy with `hoists_system_messages`, and on Messages `count_path`.

        The server decides whether to hoist by a test of its own, which fails on many
        templates that can render a late system message. A count shows the outcome.
        """
        request = build_probe_request("SUASU", "messages")
        payload = self.emulation.convert_request(request, "messages")
        count_result, tokenize_result = await session.sender.gather(
            [
                session.send_unchecked(_COUNT_PATH, request),
                session.send_unchecked("/tokenize", payload),
            ]
        )
        raise_if_transient(count_result)
        tokens = get_field(check_response(tokenize_result), "tokens") or ()
        token_count = get_field(count_result, "input_tokens")
        if token_count is None:
            # `/tokenize` needs no API key but `/v1` does, so the key may be the cause.
            await session.send_request("/v1/models")
        server = replace(self, hoists_system_messages=token_count != len(tokens))
        if session.api == "messages" and await session.has_route(_COUNT_PATH):
            return await server.verify_emulation(session, _COUNT_PATH)
        return server


@dataclass(frozen=True)
class Sglang(Vllm):
    """Renders through `/tokenize`, because it has no `/render` routes."""

    name = "SGLang"
    emulation = _SglangEmulation()
    ignores_model_name = True

    async def render_request(
        self, session: ProbeSession, request: Json
    ) -> RenderResult:
        # Its count route accepts an image for a text-only model; `/tokenize` does not.
        if self.count_path and "image" in list_block_types(request, session.api):
            return await replace(self, count_path="").render_request(session, request)
        return await super().render_request(session, request)

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        if session.api == "chat":
            return self
        # One test of the template decides hoisting for Messages and for Responses.
        return await self.configure_hoisting(session)


async def detokenize_tokens(session: ProbeSession, tokens: object) -> HTTPResult:
    if not tokens or not isinstance(tokens, list):
        raise EndpointNotFoundError("the response contains no tokens")
    payload = {"tokens": tokens, "skip_special_tokens": False}
    return await session.send_unchecked("/detokenize", payload)


def _hoist_additional_tools(request: Json) -> Json:
    """Move the tools of each `additional_tools` item into the request's `tools`."""
    items = []
    tools = list(request.get("tools") or ())
    for item in request["input"]:
        if item.get("type") == "additional_tools":
            tools += item["tools"]
        else:
            items.append(item)
    return request | {"input": items, "tools": tools}


def _hoist_system_messages(messages: list[Json]) -> list[Json]:
    """Join the system messages, with no separator, ahead of the other messages."""
    system_prompt = ""
    turns = []
    for message in messages:
        if message["role"] != "system":
            turns.append(message)
        elif isinstance(message["content"], str):
            system_prompt += message["content"]
        else:
            system_prompt += join_texts(message["content"])
    if not system_prompt:
        return turns
    return [{"role": "system", "content": system_prompt}, *turns]


def _get_render_path(api: str) -> str:
    return f"{DIALECTS[api].endpoint}/render"
