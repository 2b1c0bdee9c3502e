"""A LiteLLM callback. It runs after routing, so each deployment gets its own policy.

LiteLLM passes only an async call's keyword arguments to its deployment hook. Sync calls
and positional arguments are therefore rewritten in `log_pre_api_call`, which receives
the provider's request body just before LiteLLM serializes it.
"""

from collections.abc import Mapping
from copy import replace
from typing import Any, NamedTuple, Unpack

from litellm.integrations.custom_logger import CustomLogger
from msgspec import json

from ..apis import DIALECTS, Dialect, Json
from ..errors import BodyParseError, RequestError
from ..fitting.backend import Backend, ClientScope, Sender
from ..fitting.blocking import run_blocking
from ..fitting.credentials import ProbeCredentials, get_load_options
from ..fitting.http_client import send_probe, send_probe_async
from ..fitting.learning.rejections import REJECTION_STATUSES
from ..fitting.overflow import hoist_on_overflow
from ..fitting.resolution import PolicySource, Resolution
from ..fitting.senders import AsyncSender, BlockingSender
from ..pipeline import Pipeline
from ..policy import Policy
from ..request import parse_request, rewrite_request
from ..settings import Options, load_settings
from .litellm_deployments import Deployment, ProviderRequest

_API_BY_ASYNC_CALL_TYPE = {
    "acompletion": "chat",
    "aresponses": "responses",
    "anthropic_messages": "messages",
}
_SYNC_CALL_TYPES = ("completion", "responses")
_CALL_STATE_KEY = "devrole_state"
_ASYNC_SENDER = AsyncSender(send_probe_async)
_BLOCKING_SENDER = BlockingSender(send_probe)


class _Destination(NamedTuple):
    """A deployment's policy, and what is needed to check a request for overflow."""

    resolution: Resolution
    backend: Backend | None
    load_options: Json | None


class _CallState:
    """What one hook leaves for the next, in the details of a call.

    LiteLLM's loggers receive those details, so this class must not be serializable.

    Attributes:
        deferred_destination: For a conversation that was passed positionally.
        request: The request that was sent. LiteLLM discards it after an error.
        scope: The scope in which an async call's policy was resolved. LiteLLM adds
            headers afterwards, so those of `request` may give another.
    """

    __slots__ = ("deferred_destination", "request", "scope")

    def __init__(self) -> None:
        self.deferred_destination: _Destination | None = None
        self.request: ProviderRequest | None = None
        self.scope: ClientScope | None = None

    def __deepcopy__(self, memo: object) -> _CallState:
        return _CallState()


class DevRoleCallback(CustomLogger):  # type: ignore[misc]
    """A LiteLLM callback that rewrites each call for its deployment.

    Args:
        options: See `Options`. `models` matches the deployment's model without its
            provider prefix, not the alias.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__()
        self._pipeline = Pipeline(load_settings(options))

    async def async_pre_call_deployment_hook(
        self, kwargs: dict[str, Any], call_type: Any
    ) -> dict[str, Any] | None:
        """Return the rewritten `kwargs` of an async call; None to keep them."""
        api = _API_BY_ASYNC_CALL_TYPE.get(getattr(call_type, "value", ""))
        details = _get_call_details(kwargs)
        model = kwargs.get("model") or details.get("model")
        if api is None or not isinstance(model, str):
            return None
        state = details[_CALL_STATE_KEY] = _CallState()
        deployment = Deployment.from_arguments(model, kwargs)
        if deployment is None:
            return None
        backend = deployment.create_backend(_ASYNC_SENDER)
        if backend:
            state.scope = ProbeCredentials.from_backend(backend).scope
        upstream_api = deployment.get_upstream_api(api)
        destination = await self._resolve_destination(
            deployment, upstream_api, backend, kwargs
        )
        dialect = DIALECTS[api]
        if dialect.items_field not in kwargs:
            conversation = {dialect.items_field: details.get("messages")}
            state.deferred_destination = await _check_overflow(
                conversation, dialect, destination
            )
            return None
        # LiteLLM passes None for each parameter that the client omitted. `metadata`
        # also holds its own state, so it must not be removed.
        body = {name: value for name, value in kwargs.items() if value is not None}
        metadata = {"metadata": body.pop("metadata")} if "metadata" in body else {}
        new_body = await self._rewrite_body(body, dialect, destination)
        if new_body is None:
            return None
        return dict.fromkeys(kwargs) | new_body | metadata

    def log_pre_api_call(self, model: str, messages: object, kwargs: Json) -> None:
        """Rewrite the provider's request in place, if no other hook could."""
        is_sync_call = kwargs.get("call_type") in _SYNC_CALL_TYPES
        if is_sync_call:
            kwargs[_CALL_STATE_KEY] = _CallState()
        state = kwargs.get(_CALL_STATE_KEY)
        if state is None:
            return
        state.request = ProviderRequest.from_call_details(kwargs)
        if state.request is None:
            return
        deployment, dialect, body = state.request
        destination = state.deferred_destination
        if is_sync_call:
            backend = deployment.create_backend(_BLOCKING_SENDER)
            destination = run_blocking(
                self._resolve_destination(
                    deployment, dialect.api, backend, body.get("options")
                )
            )
        if destination is None:
            return
        new_body = run_blocking(self._rewrite_body(body, dialect, destination))
        if new_body is not None:
            body.clear()
            body.update(new_body)

    async def async_post_call_failure_deployment_hook(
        self,
        request_data: Mapping[str, Any],
        exception: Exception,
        call_type: Any,
        fallback_depth: int | None = None,
    ) -> None:
        """Learn from the rejection of an async call, for its retry or the next call."""
        details = _get_call_details(request_data)
        await self._learn_from_failure(details, exception, _ASYNC_SENDER)

    def log_failure_event(
        self, kwargs: Json, response_obj: object, start_time: object, end_time: object
    ) -> None:
        """Learn from the rejection of a sync call, for the next call."""
        if kwargs.get("call_type") in _SYNC_CALL_TYPES:
            exception = kwargs.get("exception")
            run_blocking(self._learn_from_failure(kwargs, exception, _BLOCKING_SENDER))

    async def _resolve_destination(
        self,
        deployment: Deployment,
        api: str,
        backend: Backend | None,
        options: Json | None,
    ) -> _Destination:
        """Resolve the policy of `deployment`; `off` if LiteLLM's conversion suffices.

        Args:
            options: Includes the options that decide how Ollama loads the model.
        """
        load_options = _select_load_options(options or {}) if api == "ollama" else None
        resolution = await self._pipeline.resolve_policy(
            deployment.model, api, backend, load_options
        )
        # `anthropic/claude-...` at another URL is a relay, unless it renders prompts.
        is_claude_relay = (
            deployment.provider == "anthropic"
            and deployment.has_vendor_model_name()
            and resolution.source is PolicySource.URL
        )
        if is_claude_relay or deployment.is_converted_by_litellm():
            policy = resolution.policy_config.apply_to_default(Policy("off"))
            resolution = replace(resolution, policy=policy)
        return _Destination(resolution, backend, load_options)

    async def _rewrite_body(
        self, body: Json, dialect: Dialect, destination: _Destination
    ) -> Json | None:
        """Return the body to send in place of `body`; None to send it as it is."""
        try:
            request = parse_request(body, dialect)
            processed = await self._pipeline.rewrite_request(request, *destination)
        except RequestError as error:
            if self._pipeline.should_reject(error):
                raise
            return None
        new_body: Json | None = processed.body
        return new_body

    async def _learn_from_failure(
        self, details: Json, exception: object, sender: Sender
    ) -> None:
        state: _CallState | None = details.get(_CALL_STATE_KEY)
        is_rejection = getattr(exception, "status_code", None) in REJECTION_STATUSES
        if not (is_rejection and state and state.request):
            return
        deployment, dialect, body = state.request
        backend = deployment.create_backend(sender)
        if backend is None:
            return
        backend = replace(backend, scope=state.scope)
        destination = await self._resolve_destination(
            deployment, dialect.api, backend, body.get("options")
        )
        if destination.resolution.policy.placement == "off":
            return
        try:
            request = parse_request(json.encode(body), dialect)
        except TypeError, BodyParseError, RequestError:  # not plain JSON
            return
        resolution = destination.resolution
        await self._pipeline.learn_from_rejection(request, resolution, backend)


async def _check_overflow(
    body: Json, dialect: Dialect, destination: _Destination
) -> _Destination:
    """Settle the policy for `body` now, because the hook that sends it cannot await."""
    resolution, backend, load_options = destination
    if backend and resolution.server and resolution.server.drops_old_turns:
        result = rewrite_request(parse_request(body, dialect), resolution.policy)
        if result:
            _, resolution = await hoist_on_overflow(
                result, resolution, backend, load_options
            )
    return _Destination(resolution, None, None)


def _select_load_options(options: Json) -> Json | None:
    """Select from `options` those that decide how Ollama loads the model."""
    numbers = {name: value for name, value in options.items() if isinstance(value, int)}
    request = parse_request(json.encode({"options": numbers}), DIALECTS["ollama"])
    return get_load_options(request)


def _get_call_details(kwargs: Mapping[str, Any]) -> Json:
    """Return the dict that LiteLLM passes to the logging hooks of the same call."""
    return getattr(kwargs.get("litellm_logging_obj"), "model_call_details", {})


callback = DevRoleCallback()
