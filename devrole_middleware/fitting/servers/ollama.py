"""Ollama, which renders in Go and shows the prompt through an undocumented field."""

from collections.abc import Hashable
from copy import replace
from dataclasses import dataclass

from msgspec import json

from ...apis import Json
from ...policy import Policy
from ..backend import HTTPResult
from ..probes import Rejection, RenderResult
from .base import InferenceServer
from .emulation import ConverterEmulation
from .session import EndpointNotFoundError, ProbeSession, get_field

_PROMPT_FIELDS = (
    *("messages", "tools", "truncate"),
    *("think", "reasoning", "reasoning_effort"),
)
_CLOUD_SUFFIXES = (":cloud", "-cloud")


class _OllamaEmulation(ConverterEmulation):
    """Follows `openai/responses.go` and `anthropic/anthropic.go`."""

    reasoning_field = "reasoning"
    joins_texts = True
    keeps_references = False

    def convert_request(self, request: Json, api: str) -> Json:
        payload = super().convert_request(request, api)
        if api == "messages":  # it ignores empty turns, and levels that do not apply
            payload.pop("reasoning_effort", None)
            payload["messages"] = [
                message
                for message in payload["messages"]
                if message["content"] or message.keys() != {"role", "content"}
            ]
        return payload

    def get_reasoning(self, item: Json) -> str:
        return ""  # which field Ollama reads depends on its version

    def continues_turn(self, turn: Json, field: str) -> bool:
        return field == "tool_calls"


@dataclass(frozen=True)
class Ollama(InferenceServer):
    """Renders through `/api/chat` or `/v1/chat/completions`.

    Its `/v1/messages/count_tokens` is an estimate that runs no template.

    Attributes:
        context_length: The model's context in tokens, for a request that sets no
            `num_ctx`. 0 if unknown.
    """

    name = "Ollama"
    emulation = _OllamaEmulation()
    # It ignores `tool_choice`, which no prompt shows.
    base_policy = Policy(stored=False, repairs={"billing-line", "tool-choice"})
    loads_on_demand = True
    drops_old_turns = True

    context_length: int = 0

    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        payload = {name: payload[name] for name in _PROMPT_FIELDS if name in payload}
        # A server that ignores `_debug_render_only` generates one token.
        payload |= {"stream": False, "_debug_render_only": True}
        if session.api == "ollama":
            path = "/api/chat"
            load_options = json.decode(session.credentials.load_options)
            options = load_options.get("options", {}) | {"num_predict": 1}
            payload = {"truncate": False} | payload | load_options
            payload["options"] = options
        else:
            path = "/v1/chat/completions"
            payload["max_tokens"] = 1
        debug_info = await session.fetch_field(path, payload, "_debug_info")
        if isinstance(debug_info, Rejection):
            return debug_info
        if not isinstance(debug_info, dict):
            raise EndpointNotFoundError("the response contains no prompt")
        return str(debug_info.get("rendered_template", ""))

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        response = await session.send_request("/api/tags")
        if not isinstance(get_field(response, "models"), list):
            raise EndpointNotFoundError
        entry = _find_model_entry(response, session.model)
        if entry.get("remote_host") or session.model.lower().endswith(_CLOUD_SUFFIXES):
            raise EndpointNotFoundError("cloud models are not probed")
        if "digest" in entry:
            return str(entry["digest"])
        return session.model, hash(response.body)  # for example, a fully qualified name

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        if b"num_ctx" in session.credentials.load_options:
            return replace(self, context_length=0)
        result = await session.send_unchecked("/api/ps")
        context_length = _find_model_entry(result, session.model).get("context_length")
        if not isinstance(context_length, int):
            context_length = 0
        return replace(self, context_length=context_length)


def _find_model_entry(result: HTTPResult, model: str) -> Json:
    """Return the entry for `model` in a list of models, or an empty dictionary."""
    names = (model.lower(), f"{model.lower()}:latest")
    entries = get_field(result, "models")
    if not isinstance(entries, list):
        return {}
    for entry in entries:
        if isinstance(entry, dict) and str(entry.get("name")).lower() in names:
            return entry
    return {}
