"""vLLM and SGLang, which render to token ids."""

from collections.abc import Hashable
from dataclasses import dataclass

from ...conversion import Json
from ...core.dialects import DIALECTS
from ..backend import HTTPResult, ProbeError
from ..probes import Rejection, RenderResult, build_probe_request
from .base import InferenceServer
from .blocks import list_input_items
from .session import (
    EndpointNotFoundError,
    ProbeSession,
    check_response,
    get_field,
    raise_if_transient,
    require_prompt,
)
from .vllm_conversion import (
    convert_harmony_request,
    convert_messages_request,
    convert_responses_request,
    lift_system_messages,
    normalize_chat_request,
)

_HARMONY_PREFIX = "<|start|>system<|message|>"


@dataclass(frozen=True)
class Vllm(InferenceServer):
    """Renders through the API's `/render` route, or else through `/tokenize`.

    `vllm serve` has the `/render` routes only with `--enable-scale-out`.

    Attributes:
        has_render_route: The session's API has a `/render` route.
        lifts_system_messages: Without that route: the converter moves every late
            system message to the top.
        uses_harmony: Without that route: the API is Responses and the model is gpt-oss.
    """

    name = "vLLM"

    has_render_route: bool = False
    lifts_system_messages: bool = False
    uses_harmony: bool = False

    def convert_request(self, request: Json, api: str) -> Json:
        if self.has_render_route:
            return request
        if api not in ("messages", "responses"):
            return normalize_chat_request(request)
        if self.uses_harmony:
            return convert_harmony_request(request)
        if api == "messages":
            payload = convert_messages_request(request)
        else:
            payload = convert_responses_request(request)
        if self.lifts_system_messages:
            payload["messages"] = lift_system_messages(payload["messages"])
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
        prompt = get_field(response, "prompt") or get_field(response, "text")
        return require_prompt(prompt)

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        return session.model, await Vllm().hash_sample_prompts(session)

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        result = await session.send_unchecked(
            _get_render_path(session.api), build_probe_request("SU", session.api)
        )
        raise_if_transient(result)
        if get_field(result, "token_ids"):
            return Vllm(has_render_route=True)
        if session.api == "messages":
            return Vllm(lifts_system_messages=await detect_lifting(session))
        if session.api == "responses":
            prompt = await Vllm().render_payload(session, build_probe_request("U"))
            return Vllm(uses_harmony=_HARMONY_PREFIX in prompt)
        return Vllm()


@dataclass(frozen=True)
class Sglang(Vllm):
    """Serves one template under any model name, and has no `/render` routes."""

    name = "SGLang"

    def convert_request(self, request: Json, api: str) -> Json:
        if api == "responses":  # its converter renames developer items first
            items = [
                item | {"role": "system"} if item.get("role") == "developer" else item
                for item in list_input_items(request)
            ]
            request = request | {"input": items, "instructions": None}
        return super().convert_request(request, api)

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        return await self.hash_sample_prompts(session)

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        lifts = session.api != "chat" and await detect_lifting(session)
        return Sglang(lifts_system_messages=lifts)


async def detokenize_tokens(session: ProbeSession, tokens: object) -> HTTPResult:
    if not tokens or not isinstance(tokens, list):
        raise EndpointNotFoundError("the response contains no tokens")
    payload = {"tokens": tokens, "skip_special_tokens": False}
    return await session.send_unchecked("/detokenize", payload)


async def detect_lifting(session: ProbeSession) -> bool:
    """Return False only if the Messages route keeps a late system message in place.

    The server decides by a test of its own, which fails on many templates that can
    render such a message. The token count of the route shows the outcome.
    """
    request = build_probe_request("SUASU", "messages")
    count_result, tokenize_result = await session.sender.gather(
        [
            session.send_unchecked("/v1/messages/count_tokens", request),
            session.send_unchecked("/tokenize", convert_messages_request(request)),
        ]
    )
    raise_if_transient(count_result)
    check_response(tokenize_result)
    tokens = get_field(tokenize_result, "tokens")
    token_count = get_field(count_result, "input_tokens")
    if token_count is None:
        # `/tokenize` needs no API key but `/v1` does, so the key may be the cause.
        await session.send_request("/v1/models")
    return not (isinstance(tokens, list) and token_count == len(tokens))


def _get_render_path(api: str) -> str:
    return f"{DIALECTS[api].endpoint}/render"
