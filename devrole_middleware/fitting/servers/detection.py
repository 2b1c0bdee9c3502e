"""Identifies the server behind an upstream, without making any server generate."""

from contextlib import suppress
from copy import replace
from typing import NamedTuple
from urllib.parse import quote

from ..backend import (
    HTTPResponse,
    HTTPResult,
    ProbeError,
    TransportFailure,
)
from ..probes import build_probe_request
from .base import MODEL_LOAD_TIMEOUT_SECONDS, InferenceServer
from .koboldcpp import KoboldCpp
from .llama_cpp import LlamaCpp
from .ollama import Ollama
from .session import (
    EndpointNotFoundError,
    ProbeSession,
    check_response,
    get_field,
    raise_if_transient,
)
from .vllm import Sglang, Vllm, detokenize_tokens

# Both GET routes are answered at once, even by a llama-server that is asleep.
_DETECTION_TIMEOUT_SECONDS = 1.9


class DetectedServer(NamedTuple):
    """A server, and how probes address it if it is behind llama-swap.

    Attributes:
        path_prefix: The server's path below the upstream's root.
        served_model: The server's own name for the model, if it is not the client's.
    """

    server: InferenceServer
    path_prefix: str = ""
    served_model: str = ""

    def bind_session(self, session: ProbeSession) -> ProbeSession:
        """Return `session` with the server's own root URL and model name."""
        if not self.path_prefix:
            return session
        return _bind_to_llama_swap(session, self.path_prefix, self.served_model)


async def detect_server(session: ProbeSession) -> DetectedServer:
    """Identify the server for `session.model`, or raise ProbeError."""
    quick_session = replace(session, timeout_seconds=_DETECTION_TIMEOUT_SECONDS)
    props_result, version_result = await session.sender.gather(
        [quick_session.send_unchecked(path) for path in ("/props", "/api/version")]
    )
    if get_field(version_result, "build_date") is not None:
        return await _detect_behind_llama_swap(session)
    if isinstance(get_field(version_result, "version"), str):
        result = await session.send_unchecked("/api/extra/version")
        if get_field(result, "result") == "KoboldCpp":
            return DetectedServer(KoboldCpp())
        raise_if_transient(result)
        return DetectedServer(Ollama())
    if isinstance(version_result, TransportFailure):
        check_response(version_result)
    return DetectedServer(await _detect_by_rendering(session, props_result))


async def _detect_behind_llama_swap(session: ProbeSession) -> DetectedServer:
    """Identify the server that llama-swap starts for the model."""
    segments = session.model.split("/")
    if not all(segment.strip(".") for segment in segments):  # would leave /upstream/
        raise EndpointNotFoundError("the model name is not valid in a URL path")
    path_prefix = "/upstream/" + quote(session.model, safe="/:")
    model_session = _bind_to_llama_swap(session, path_prefix, "")
    props_result, models_result = await session.sender.gather(
        [model_session.send_unchecked(path) for path in ("/props", "/v1/models")]
    )
    # llama-swap does not apply `useModelName` to requests under /upstream/.
    names = [entry["id"] for entry in get_field(models_result, "data") or ()]
    served_model = names[0] if names and session.model not in names else ""
    model_session = _bind_to_llama_swap(session, path_prefix, served_model)
    server = await _detect_by_rendering(model_session, props_result)
    return DetectedServer(server, path_prefix, served_model)


def _bind_to_llama_swap(
    session: ProbeSession, path_prefix: str, served_model: str
) -> ProbeSession:
    # llama-swap may have to start the server again for any request.
    return replace(
        session,
        root_url=session.root_url + path_prefix,
        model=served_model or session.model,
        timeout_seconds=MODEL_LOAD_TIMEOUT_SECONDS,
    )


async def _detect_by_rendering(
    session: ProbeSession, props_result: HTTPResult
) -> InferenceServer:
    """Distinguish llama.cpp, vLLM and SGLang, given the result of `GET /props`."""
    if get_field(props_result, "build_info") is not None:
        return LlamaCpp()
    if isinstance(props_result, HTTPResponse) and props_result.server == LlamaCpp.name:
        session = replace(session, timeout_seconds=MODEL_LOAD_TIMEOUT_SECONDS)

    request = build_probe_request("U")
    template_result, tokenize_result = await session.sender.gather(
        [
            session.send_unchecked(path, request)
            for path in ("/apply-template", "/tokenize")
        ]
    )
    if isinstance(get_field(template_result, "prompt"), str):
        return LlamaCpp(has_props_endpoint=False)
    if tokens := get_field(tokenize_result, "tokens"):
        result = await detokenize_tokens(session, tokens)
        if get_field(result, "prompt"):
            return Vllm()
        if get_field(result, "text"):
            return Sglang()
        check_response(result)
    for result in (template_result, tokenize_result):
        with suppress(EndpointNotFoundError):
            if check_response(result).status == 500:
                raise ProbeError("HTTP 500")
    raise EndpointNotFoundError
