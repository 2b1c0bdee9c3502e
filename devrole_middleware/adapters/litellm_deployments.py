"""Determines where LiteLLM sends a call. The rules follow LiteLLM's `main.py`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import litellm
from litellm.litellm_core_utils.credential_accessor import CredentialAccessor
from litellm.llms.bedrock.common_utils import BedrockModelInfo
from litellm.secret_managers.main import get_secret_str

from ..apis import DIALECTS, Dialect, Json
from ..apis.routes import Routes
from ..errors import ConfigError
from ..fitting.backend import Backend, Sender
from ..fitting.http_client import create_upstream_backend
from ..fitting.providers import is_hosted_provider
from ..network import split_url


class _ProviderDefaults(NamedTuple):
    """What applies if neither the call nor `get_llm_provider` gives a URL or key."""

    url_variables: tuple[str, ...] = ()
    url: str = ""
    key_variable: str = ""


_OPENAI_DEFAULTS = _ProviderDefaults(
    ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "https://api.openai.com/v1",
    "OPENAI_API_KEY",
)
_DEFAULTS_BY_PROVIDER = {
    "openai": _OPENAI_DEFAULTS,
    "custom_openai": _OPENAI_DEFAULTS,
    "openai_like": _ProviderDefaults(("OPENAI_LIKE_API_BASE",)),
    "azure": _ProviderDefaults(("AZURE_API_BASE",)),
    "anthropic": _ProviderDefaults(
        ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
    ),
    "ollama_chat": _ProviderDefaults(
        ("OLLAMA_API_BASE",), "http://localhost:11434", "OLLAMA_API_KEY"
    ),
    "openrouter": _ProviderDefaults(
        ("OPENROUTER_API_BASE",), "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"
    ),
}
_ROUTES = Routes({})
# LiteLLM converts every call for these providers to one API.
_API_BY_PROVIDER = {"anthropic": "messages", "ollama_chat": "ollama"}
# These providers' formats have no instruction roles, and LiteLLM converts to them.
_NATIVE_FORMAT_PROVIDERS = ("gemini", "vertex_ai_beta", "bedrock_converse")
# These providers take a deployment's own name or an ARN as the model.
_CLOUD_PROVIDERS = ("bedrock", "bedrock_mantle", "vertex_ai", "azure_ai")


class Deployment(NamedTuple):
    """The destination of one call.

    Attributes:
        model: The model's name without its provider prefix.
        url: The base URL or the endpoint's URL; empty if it is unknown.
    """

    provider: str
    model: str
    url: str
    api_key: str | None = None
    headers: Mapping[str, object] | None = None

    @classmethod
    def from_arguments(cls, model: str, arguments: Mapping[str, Any]) -> Self | None:
        """Resolve a call's `model` and keyword `arguments`; None if LiteLLM cannot."""
        credential_name = arguments.get("litellm_credential_name")
        if credential_name:
            credentials = CredentialAccessor.get_credential_values(credential_name)
            arguments = {**arguments, **credentials}
        client = arguments.get("client")
        url = (
            str(getattr(client, "base_url", ""))
            or arguments.get("api_base")
            or arguments.get("base_url")
        )
        api_key = getattr(client, "api_key", None) or arguments.get("api_key")
        try:
            model, provider, provider_key, url = litellm.get_llm_provider(
                model, arguments.get("custom_llm_provider"), url, api_key
            )
        except litellm.BadRequestError:
            return None  # LiteLLM raises it again, with the caller's context

        defaults = _DEFAULTS_BY_PROVIDER.get(provider)
        if defaults:
            if provider == "ollama_chat":
                url = litellm.api_base or url
            url = url or litellm.api_base or _read_url(defaults)
            api_key = api_key or litellm.api_key or _read_api_key(defaults)
        headers = arguments.get("extra_headers") or arguments.get("headers")
        return cls(provider, model, url or "", api_key or provider_key, headers)

    def get_upstream_api(self, call_api: str) -> str:
        """Return the API on which the upstream gets a call that uses `call_api`."""
        return _API_BY_PROVIDER.get(self.provider, call_api)

    def uses_standard_api(self) -> bool:
        """Return whether the upstream gets one of our four APIs, at its usual path."""
        return self.provider != "azure" and (
            self.provider in _DEFAULTS_BY_PROVIDER
            or self.provider in litellm.openai_compatible_providers
        )

    def is_converted_by_litellm(self) -> bool:
        """Return whether the model takes instructions as LiteLLM sends them."""
        if self.provider in _NATIVE_FORMAT_PROVIDERS:
            return True
        name = self.model.lower()
        if self.provider in _CLOUD_PROVIDERS:
            return (
                "claude" in name
                or "gemini" in name
                or (self.provider == "bedrock" and _uses_converse_api(self.model))
            )
        if self.provider == "anthropic":
            return split_url(self.url).hostname == "api.anthropic.com"
        return self.has_vendor_model_name() and is_hosted_provider(self.url)

    def has_vendor_model_name(self) -> bool:
        """Return whether the name is Claude's or Gemini's, not a fine-tune's."""
        return self.model.rpartition("/")[2].startswith(("claude-", "gemini-"))

    def create_backend(self, probe_sender: Sender) -> Backend | None:
        """Describe the upstream, to be probed with the deployment's credentials."""
        can_probe = self.uses_standard_api() and not self.is_converted_by_litellm()
        sender = probe_sender if can_probe else None
        try:
            backend = create_upstream_backend(self.url, self.api_key, sender)
        except ConfigError:
            return None
        headers = dict(backend.headers)
        for name, value in (self.headers or {}).items():
            if isinstance(value, str):
                headers[name.lower()] = value
        return Backend(backend.url, sender, headers.items(), backend.query)


class ProviderRequest(NamedTuple):
    """A request as LiteLLM sends it. The deployment's URL is the endpoint's."""

    deployment: Deployment
    dialect: Dialect
    body: Json

    @classmethod
    def from_call_details(cls, details: Json) -> Self | None:
        """Read a logging hook's `details`; None if the body cannot be rewritten."""
        arguments = details.get("additional_args") or {}
        body = arguments.get("complete_input_dict")
        headers = arguments.get("headers") or {}
        # An AWS signature covers the body, which LiteLLM has already serialized.
        is_signed = str(headers.get("Authorization")).startswith("AWS4-")
        if not isinstance(body, dict) or is_signed:
            return None
        deployment = Deployment(
            details.get("custom_llm_provider") or "",
            details["model"],
            str(arguments.get("api_base") or ""),
            details.get("api_key"),
            headers,
        )
        url = split_url(deployment.url)
        dialect = _ROUTES.match(url.path)
        if dialect:
            return cls(deployment, dialect, body)
        # A call through the openai SDK reports its base URL instead.
        uses_sdk = deployment.provider == "azure" or deployment.uses_standard_api()
        if not uses_sdk or "messages" not in body:
            return None
        url = url._replace(path=f"{url.path.rstrip('/')}/chat/completions")
        return cls(deployment._replace(url=url.geturl()), DIALECTS["chat"], body)


def _read_url(defaults: _ProviderDefaults) -> str:
    for variable_name in defaults.url_variables:
        url: str | None = get_secret_str(variable_name)
        if url:
            return url
    return defaults.url


def _read_api_key(defaults: _ProviderDefaults) -> str | None:
    return get_secret_str(defaults.key_variable) if defaults.key_variable else None


def _uses_converse_api(model: str) -> bool:
    return BedrockModelInfo.get_bedrock_route(model) in ("converse", "converse_like")
