"""Selects the upstream's model, and reads its limits and capabilities.

A server often allocates a far smaller context than the model was trained for, and
decides on it when it loads the model. The readers therefore load the model first.
"""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from msgspec import Struct

from ..errors import ConfigError
from ..fitting.providers import is_hosted_provider
from .upstream_client import MODEL_LOAD_TIMEOUT_SECONDS, UpstreamClient

_MAX_OUTPUT_TOKENS = 32_000
_MAX_LISTED_MODELS = 50
# Only Anthropic and OpenAI serve these models, so a gateway forwards them there.
_PROPRIETARY_MODEL_NAME = re.compile(r"(.+/)?(claude-|gpt-\d|o\d)")
# Up to 0.33, Ollama hides a namespace's tools, or returns their calls without it.
_OLD_OLLAMA_VERSION = re.compile(r"0\.([12]\d|3[0-3])\.")


@dataclass(frozen=True)
class Model:
    """A model as the upstream serves it. A size is None if it is unknown.

    Attributes:
        max_completion_tokens: The upstream's own limit for the output of a request.
        supports_web_search: The upstream runs the hosted web search tool.
        ignores_namespace_tools: They do not work, and the upstream reports no error.
        render_path: The route that renders a chat request, if the upstream has one
            and passes `chat_template_kwargs` to the template on every API.
        should_preload_tools: An agent must not add tools during a session, because
            that would invalidate the prompt cache.
    """

    name: str
    context_size: int | None = None
    supports_images: bool = False
    max_completion_tokens: int | None = None
    supports_web_search: bool = False
    ignores_namespace_tools: bool = False
    render_path: str = ""
    should_preload_tools: bool = False

    @property
    def max_output_tokens(self) -> int | None:
        """The output limit of a request, or None to keep the agent's default.

        Agents reserve up to 32,000 tokens for output, and vLLM rejects a request
        whose prompt and output limit together exceed the context.
        """
        if self.context_size is None:
            return None
        upstream_limit = self.max_completion_tokens or _MAX_OUTPUT_TOKENS
        return min(_MAX_OUTPUT_TOKENS, upstream_limit, max(1, self.context_size // 4))


class _Modalities(Struct):
    vision: bool = False


class _Architecture(Struct):
    input_modalities: list[str] = []


class _ModelEntry(Struct):
    """An entry of `GET /v1/models`."""

    id: str
    owned_by: str | None = None
    max_model_len: int | None = None  # vLLM and SGLang
    context_length: int | None = None  # OpenRouter
    context_window: int | None = None  # Groq
    max_completion_tokens: int | None = None  # Groq
    max_context_length: int | None = None  # Mistral
    architecture: _Architecture | str | None = None  # OpenRouter


class _ModelList(Struct):
    data: list[_ModelEntry] | None  # Ollama sends null when it has no model.


class _LlamaSlotSettings(Struct):
    n_ctx: int


class _LlamaProperties(Struct):
    default_generation_settings: _LlamaSlotSettings
    modalities: _Modalities | None = None


class _OllamaProcess(Struct):
    name: str
    context_length: int | None = None


class _OllamaProcessList(Struct):
    models: list[_OllamaProcess]


class _OllamaDetails(Struct):
    capabilities: list[str]
    model_info: dict[str, Any] | None = None
    remote_host: str = ""


class _OllamaVersion(Struct):
    version: str


class _OllamaCloudStatus(Struct):
    disabled: bool


class _OllamaStatus(Struct):
    cloud: _OllamaCloudStatus


class _LMStudioConfig(Struct):
    context_length: int


class _LMStudioInstance(Struct):
    id: str
    config: _LMStudioConfig


class _LMStudioModel(Struct):
    key: str
    loaded_instances: list[_LMStudioInstance]
    capabilities: _Modalities | None = None


class _LMStudioModelList(Struct):
    models: list[_LMStudioModel]


async def discover_model(
    client: UpstreamClient, name: str | None, *, warn: Callable[[str], object]
) -> Model:
    """Return the model called `name`, or the upstream's only model for None.

    Args:
        warn: Called with a message if the upstream does not seem to know `name`.

    Raises:
        ConfigError: The upstream is unavailable, or `name` is None and the upstream
            does not list exactly one model.
    """
    listing = await client.fetch_json("/v1/models", _ModelList, is_required=True)
    if listing is None and not name:
        raise ConfigError(
            f"{client.base_url} has no model list at /v1/models. Check --upstream, "
            "or name the model with --model."
        )
    entries = {}
    if listing and listing.data:
        entries = {entry.id: entry for entry in listing.data}
    name = name or _select_only_model(entries)
    if not name.isprintable():
        raise ConfigError(f"the model name {name!a} has unprintable characters")
    model = await _read_model(client, name, entries)
    if model is None:
        # Gateways accept names that they do not list, so this is not an error.
        if entries and name not in entries:
            names = _format_names(entries)
            warn(f"the upstream does not list {name!r}. It lists:{names}")
        model = Model(name, supports_web_search=is_proprietary_model(name))
    if is_hosted_provider(client.base_url):
        return copy.replace(model, supports_web_search=True)
    return model


def is_proprietary_model(name: str) -> bool:
    """Return whether only Anthropic or OpenAI serves a model called `name`."""
    return bool(_PROPRIETARY_MODEL_NAME.match(name))


def _select_only_model(names: Collection[str]) -> str:
    # LM Studio is installed with an embedding model, and the list has no type field.
    names = [name for name in names if "embed" not in name.lower()]
    if not names:
        raise ConfigError(
            "the upstream lists no chat model. Load one, or name it with --model."
        )
    if len(names) > 1:
        raise ConfigError(
            f"the upstream has {len(names)} models. Select one with --model:"
            + _format_names(names)
        )
    return names[0]


def _format_names(names: Collection[str]) -> str:
    lines = [" ".join(name.split()) for name in sorted(names)[:_MAX_LISTED_MODELS]]
    if len(names) > len(lines):
        lines.append(f"and {len(names) - len(lines)} more")
    return "".join(f"\n  {line}" for line in lines)


async def _read_model(
    client: UpstreamClient, name: str, entries: Mapping[str, _ModelEntry]
) -> Model | None:
    """Return the model from the first server API that describes it, or else None."""
    # llama.cpp's router lists the context size that a model was trained for. Older
    # builds serve that list without a key, so only /props shows a missing key.
    if any(entry.owned_by == "llamacpp" for entry in entries.values()):
        model = await _read_llama_cpp_model(client, name, is_required=True)
        if model:
            return model
    if name in entries:
        model = _read_model_entry(entries[name])
        if model:
            return model
    for read_model in (
        _read_llama_cpp_model,
        _read_ollama_model,
        _read_lm_studio_model,
        _read_llama_swap_model,
    ):
        model = await read_model(client, name)
        if model:
            return model
    return None


def _read_model_entry(entry: _ModelEntry) -> Model | None:
    context_size = (
        entry.max_model_len
        or entry.context_length
        or entry.context_window
        or entry.max_context_length
    )
    if not context_size:
        return None
    supports_images = (
        isinstance(entry.architecture, _Architecture)
        and "image" in entry.architecture.input_modalities
    )
    # vLLM and SGLang serve an open model, whatever its alias.
    is_self_hosted = entry.max_model_len is not None
    return Model(
        entry.id,
        context_size,
        supports_images,
        entry.max_completion_tokens,
        supports_web_search=not is_self_hosted and is_proprietary_model(entry.id),
        render_path="/tokenize" if entry.owned_by == "vllm" else "",
    )


async def _read_llama_cpp_model(
    client: UpstreamClient, name: str, *, root: str = "", is_required: bool = False
) -> Model | None:
    """Read the context size of one slot. In router mode, this loads the model."""
    properties = await client.fetch_json(
        f"{root}/props",
        _LlamaProperties,
        query=urlencode({"model": name}),
        timeout_seconds=MODEL_LOAD_TIMEOUT_SECONDS,
        is_required=is_required,
    )
    if properties is None:
        return None
    return Model(
        name,
        properties.default_generation_settings.n_ctx or None,
        bool(properties.modalities and properties.modalities.vision),
        ignores_namespace_tools=True,
        render_path=f"{root}/apply-template",
    )


async def _read_llama_swap_model(client: UpstreamClient, name: str) -> Model | None:
    return await _read_llama_cpp_model(client, name, root=f"/upstream/{quote(name)}")


async def _read_ollama_model(client: UpstreamClient, name: str) -> Model | None:
    if await client.fetch_json("/api/ps", _OllamaProcessList) is None:
        return None
    details = await client.fetch_json("/api/show", _OllamaDetails, body={"model": name})
    if details is None:
        return None
    context_size = await _read_ollama_context_size(client, name, details)
    # Ollama searches through its cloud service, also for a local model.
    status = await client.fetch_json("/api/status", _OllamaStatus)
    release = await client.fetch_json("/api/version", _OllamaVersion)
    return Model(
        name,
        context_size,
        supports_images="vision" in details.capabilities,
        supports_web_search=status is not None and not status.cloud.disabled,
        ignores_namespace_tools=bool(
            release and _OLD_OLLAMA_VERSION.match(release.version)
        ),
    )


async def _read_ollama_context_size(
    client: UpstreamClient, name: str, details: _OllamaDetails
) -> int | None:
    if details.remote_host:  # A cloud model is served with its full context.
        info = details.model_info or {}
        size = info.get(f"{info.get('general.architecture')}.context_length")
        return size if isinstance(size, int) else None

    # With no prompt, this loads the model with the options that the /v1 routes use.
    await client.load_model("/api/generate", {"model": name})
    running = await client.fetch_json("/api/ps", _OllamaProcessList)
    if running is None:
        return None
    for process in running.models:
        if process.name.lower() in (name.lower(), f"{name.lower()}:latest"):
            return process.context_length
    return None


async def _read_lm_studio_model(client: UpstreamClient, name: str) -> Model | None:
    model = await _find_lm_studio_model(client, name)
    if model is None or model.context_size:
        return model
    # Unlike /api/v1/models/load, a completion obeys the user's just-in-time loading
    # and unloading settings.
    messages = [{"role": "user", "content": "Hi"}]
    await client.load_model(
        "/v1/chat/completions", {"model": name, "messages": messages, "max_tokens": 1}
    )
    return await _find_lm_studio_model(client, name)


async def _find_lm_studio_model(client: UpstreamClient, name: str) -> Model | None:
    listing = await client.fetch_json("/api/v1/models", _LMStudioModelList)
    if listing is None:
        return None
    for model in listing.models:
        sizes = {
            instance.id: instance.config.context_length
            for instance in model.loaded_instances
        }
        if name in sizes or name == model.key:
            return Model(
                name,
                sizes.get(name, min(sizes.values(), default=None)),
                bool(model.capabilities and model.capabilities.vision),
            )
    return None
