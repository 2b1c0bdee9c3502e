"""Ollama, which renders in Go and shows the prompt through an undocumented field."""

from collections.abc import Hashable
from copy import replace
from dataclasses import dataclass

from msgspec import json

from ...conversion import Json
from ...policy import Policy
from ..backend import HTTPResponse
from ..probes import Rejection, RenderResult
from .base import InferenceServer
from .ollama_conversion import convert_to_native_request
from .session import EndpointNotFoundError, ProbeSession, get_field

_CLOUD_SUFFIXES = (":cloud", "-cloud")


@dataclass(frozen=True)
class Ollama(InferenceServer):
    """Renders through `/api/chat`, the only route that can turn truncation off.

    Attributes:
        context_length: The model's context in tokens, for a request that sets no
            `num_ctx`. 0 if unknown.
    """

    name = "Ollama"
    base_policy = Policy(stored=False, repairs={"billing-line"})
    loads_on_demand = True
    supports_only_function_tools = True
    drops_old_turns = True

    context_length: int = 0

    def convert_request(self, request: Json, api: str) -> Json:
        return convert_to_native_request(request, api) | {"truncate": False}

    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        load_options = json.decode(session.credentials.load_options)
        payload = payload | load_options | {"stream": False, "_debug_render_only": True}
        # A server that ignores `_debug_render_only` generates one token.
        payload["options"] = load_options.get("options", {}) | {"num_predict": 1}
        debug_info = await session.fetch_field("/api/chat", payload, "_debug_info")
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
        response = await session.send_unchecked("/api/ps")
        context_length = None
        if isinstance(response, HTTPResponse):
            entry = _find_model_entry(response, session.model)
            context_length = entry.get("context_length")
        if not isinstance(context_length, int):
            context_length = 0
        return replace(self, context_length=context_length)


def _find_model_entry(response: HTTPResponse, model: str) -> Json:
    """Return the entry for `model` in a list of models, or an empty dictionary."""
    names = (model.lower(), f"{model.lower()}:latest")
    entries = get_field(response, "models")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and str(entry.get("name")).lower() in names:
            return entry
    return {}
