"""A LiteLLM callback. It runs after routing, so each deployment gets its own policy.

LiteLLM passes only an async call's keyword arguments to its deployment hook. Sync calls
and positional arguments are therefore rewritten in `log_pre_api_call`, which receives
the provider's request body just before LiteLLM serializes it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Unpack

from litellm.integrations.custom_logger import CustomLogger
from msgspec import json

from ..apis import DIALECTS, Dialect, Json
from ..errors import BodyParseError, RequestError
from ..fitting.backend import Backend
from ..fitting.blocking import run_blocking
from ..fitting.http_client import send_probe, send_probe_async
from ..fitting.learning.rejections import REJECTION_STATUSES
from ..fitting.resolution import Resolution
from ..fitting.senders import AsyncSender, BlockingSender
from ..pipeline import Pipeline, ProcessedRequest, call_rewrite_hook
from ..policy import Policy
from ..request import parse_request, rewrite_request
from ..settings import Options, load_settings
from .litellm_deployments import Deployment, ProviderRequest
from .litellm_policy import (
    select_deployment_policy,
    select_load_options,
    select_request_policy,
)

_API_BY_ASYNC_CALL_TYPE = {
    "acompletion": "chat",
    "aresponses": "responses",
    "anthropic_messages": "messages",
}
_SYNC_CALL_TYPES = ("completion", "responses")
_CALL_STATE_KEY = "devrole_state"
_ASYNC_SENDER = AsyncSender(send_probe_async)
_BLOCKING_SENDER = BlockingSender(send_probe)


class _CallState:
    """What one hook leaves for the next, in the details of a call.

    LiteLLM's loggers receive those details, so this class must not be serializable.

    Attributes:
        deferred_policy: The policy for a conversation that was passed positionally.
        request: The request that was sent. LiteLLM discards it after an error.
    """

    __slots__ = ("deferred_policy", "request")

    def __init__(self) -> None:
        self.deferred_policy: Policy | None = None
        self.request: ProviderRequest | None = None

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
        self._settings = load_settings(options)
        self._pipeline = Pipeline(self._settings)
        self._resolver = self._pipeline.resolver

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
        upstream_api = deployment.get_upstream_api(api)
        resolution = await self._resolve_policy_async(deployment, upstream_api, kwargs)
        dialect = DIALECTS[api]
        # LiteLLM passes None for each parameter that the client omitted.
        request = {name: value for name, value in kwargs.items() if value is not None}
        conversation = {dialect.items_field: details.get("messages")}  # if positional
        policy = await select_request_policy(
            ProviderRequest(deployment, dialect, conversation | request),
            resolution,
            select_load_options(upstream_api, kwargs),
            _ASYNC_SENDER,
        )
        if dialect.items_field not in kwargs:
            state.deferred_policy = policy
            return None
        rewritten = self._rewrite_request(request, dialect, policy)
        return rewritten and dict.fromkeys(kwargs) | rewritten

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
        _, dialect, body = state.request
        policy = state.deferred_policy
        if is_sync_call:
            policy = run_blocking(
                select_request_policy(
                    state.request,
                    self._resolve_policy(state.request),
                    select_load_options(dialect.api, body.get("options")),
                    _BLOCKING_SENDER,
                )
            )
        if policy and (rewritten := self._rewrite_request(body, dialect, policy)):
            body.clear()
            body.update(rewritten)

    async def async_post_call_failure_deployment_hook(
        self,
        request_data: Mapping[str, Any],
        exception: Exception,
        call_type: Any,
        fallback_depth: int | None = None,
    ) -> None:
        """Learn from the rejection of an async call, for its retry or the next call."""
        request = self._get_rejected_request(_get_call_details(request_data), exception)
        if request is None:
            return
        deployment, dialect, body = request
        resolution = await self._resolve_policy_async(
            deployment, dialect.api, body.get("options")
        )
        backend = deployment.create_backend(_ASYNC_SENDER)
        await self._learn_policy(request, resolution, backend)

    def log_failure_event(
        self, kwargs: Json, response_obj: object, start_time: object, end_time: object
    ) -> None:
        """Learn from the rejection of a sync call, for the next call."""
        if kwargs.get("call_type") not in _SYNC_CALL_TYPES:
            return
        request = self._get_rejected_request(kwargs, kwargs.get("exception"))
        if request is None:
            return
        resolution = self._resolve_policy(request)
        backend = request.deployment.create_backend(_BLOCKING_SENDER)
        run_blocking(self._learn_policy(request, resolution, backend))

    def _resolve_policy(self, request: ProviderRequest) -> Resolution:
        deployment, dialect, body = request
        return run_blocking(
            self._resolver.resolve_policy(
                deployment.model,
                dialect.api,
                self._settings.get_policy_config(deployment.model, dialect.api),
                deployment.create_backend(_BLOCKING_SENDER),
                load_options=select_load_options(dialect.api, body.get("options")),
            )
        )

    async def _resolve_policy_async(
        self, deployment: Deployment, api: str, options: Json | None
    ) -> Resolution:
        return await self._resolver.resolve_policy(
            deployment.model,
            api,
            self._settings.get_policy_config(deployment.model, api),
            deployment.create_backend(_ASYNC_SENDER),
            load_options=select_load_options(api, options),
        )

    def _rewrite_request(
        self, request: Json, dialect: Dialect, policy: Policy
    ) -> Json | None:
        settings = self._settings
        try:
            result = rewrite_request(parse_request(request, dialect), policy)
        except RequestError as error:
            if self._pipeline.should_reject(error):
                raise
            return None
        if result and self._pipeline.report_hook:
            call_rewrite_hook(self._pipeline.report_hook, result)
        return result.body if result and not settings.dry_run else None

    def _get_rejected_request(
        self, details: Json, exception: object
    ) -> ProviderRequest | None:
        status = getattr(exception, "status_code", None)
        if self._settings.dry_run or status not in REJECTION_STATUSES:
            return None
        state: _CallState | None = details.get(_CALL_STATE_KEY)
        return state.request if state else None

    async def _learn_policy(
        self,
        request: ProviderRequest,
        resolution: Resolution,
        backend: Backend | None,
    ) -> None:
        is_unchanged = (
            select_deployment_policy(request.deployment, resolution).placement == "off"
        )
        if backend is None or is_unchanged:
            return None
        with suppress(TypeError, BodyParseError, RequestError):  # not plain JSON
            parsed = parse_request(json.encode(request.body), request.dialect)
            processed = ProcessedRequest(None, parsed, None, resolution, backend)
            await self._pipeline.learn_from_rejection(processed)


def _get_call_details(kwargs: Mapping[str, Any]) -> Json:
    """Return the dict that LiteLLM passes to the logging hooks of the same call."""
    return getattr(kwargs.get("litellm_logging_obj"), "model_call_details", {})


callback = DevRoleCallback()
