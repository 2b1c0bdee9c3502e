"""Identifies the server behind an upstream, without making any server generate."""

from contextlib import suppress
from copy import replace
from urllib.parse import quote

from ..backend import HTTPResponse, HTTPResult, ProbeError, TransportFailure
from ..probes import build_probe_request
from .base import InferenceServer
from .koboldcpp import KoboldCpp
from .llama_cpp import LlamaCpp
from .ollama import Ollama
from .session import (
    MODEL_LOAD_TIMEOUT_SECONDS,
    EndpointNotFoundError,
    ProbeSession,
    check_response,
    get_field,
    raise_if_transient,
)
from .vllm import Sglang, Vllm, detokenize_tokens

# Both GET routes are answered at once, even by a llama-server that is asleep.
_DETECTION_TIMEOUT_SECONDS = 1.9


async def detect_server(session: ProbeSession) -> InferenceServer:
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
            return KoboldCpp()
        raise_if_transient(result)
        return Ollama()
    if isinstance(version_result, TransportFailure):
        check_response(version_result)
    return await _detect_by_rendering(session, props_result)


async def _detect_behind_llama_swap(session: ProbeSession) -> InferenceServer:
    """Identify the server that llama-swap starts for the model."""
    segments = session.model.split("/")
    if not all(segment.strip(".") for segment in segments):  # would leave /upstream/
        raise EndpointNotFoundError("the model name is not valid in a URL path")
    path_prefix = "/upstream/" + quote(session.model, safe="/:")
    model_session = session.bind_to_llama_swap(path_prefix)
    props_result, models_result = await session.sender.gather(
        [model_session.send_unchecked(path) for path in ("/props", "/v1/models")]
    )
    # llama-swap does not apply `useModelName` to requests under /upstream/.
    names = [entry["id"] for entry in get_field(models_result, "data") or ()]
    served_model = names[0] if names and session.model not in names else ""
    model_session = session.bind_to_llama_swap(path_prefix, served_model)
    server = await _detect_by_rendering(model_session, props_result)
    return replace(server, path_prefix=path_prefix, served_model=served_model)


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
    tokens = get_field(tokenize_result, "tokens")
    if tokens:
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
