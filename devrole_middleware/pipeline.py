"""The request path of every entry point: parse, resolve the policy, rewrite, retry."""

from collections.abc import Awaitable, Callable
from copy import replace
from functools import cached_property, lru_cache
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from .apis import Dialect, Json
from .errors import BodyParseError, RequestError
from .fitting.backend import Backend
from .fitting.credentials import get_load_options
from .fitting.policy_config import PolicyConfig
from .fitting.resolution import PolicySource, Resolution
from .fitting.resolver import (
    MAX_MODEL_NAME_LENGTH,
    PolicyResolver,
    log_info,
    log_warning,
)
from .policy import Placement, Policy, as_policy
from .report import Report
from .request import ParsedRequest, RewriteResult, parse_request, rewrite_request
from .settings import Settings, build_final_config

if TYPE_CHECKING:
    from .fitting.learning.learner import LearningEvent, PolicyLearner

# A backend, or a function that selects one by the request's model.
type BackendSource = Backend | Callable[[str], Backend | None] | None


class ProcessedRequest(Struct, gc=False):
    """A request that has been through the pipeline.

    Attributes:
        body: The body to forward: uncompressed bytes, or a dict if a mapping was
            parsed. None to forward the original, which is always so in a dry run.
        result: The rewrite, also in a dry run. None if nothing changed.
        backend: The destination, if it is known.
        is_rejected: `Pipeline.send_request` has found its response to be a rejection.
    """

    body: Any
    request: ParsedRequest
    result: RewriteResult | None
    resolution: Resolution
    backend: Backend | None
    is_rejected: bool = False


class BackendResponse(Protocol):
    """A response whose headers have arrived, and that the client has not seen."""

    status: int

    async def detect_rejection(self) -> bool:
        """Return whether this is a rejection, without consuming the body."""

    async def aclose(self) -> None:
        """Discard the response."""


class Pipeline:
    """Applies `settings` to requests. Thread-safe.

    Args:
        log: Called with one line for each new choice of policy, and for each search.
        warn: Called for a failed probe and for each result of a dry run. The default
            is `log` if that is given.
        log_dry_runs: False if the caller logs each request of a dry run itself.
        on_learning_event: Called for each `LearningEvent`.
        clock: Returns monotonic seconds.

    Attributes:
        resolve_offline: Returns the resolution for a model, an API and optionally a
            backend's URL, with no I/O.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        log: Callable[[str], object] | None = None,
        warn: Callable[[str], object] | None = None,
        log_dry_runs: bool = True,
        on_learning_event: Callable[[LearningEvent], object] | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.settings = settings
        self.resolver = PolicyResolver(
            fit=settings.fit, log=log, warn=warn, clock=clock
        )
        self._log = log or log_info
        self._warn = warn or log or log_warning
        self._on_learning_event = on_learning_event
        self.report_hook = settings.on_rewrite
        if settings.dry_run and log_dry_runs:
            self.report_hook = self._report_dry_run
        # With no backend, the policy depends only on the model and the API, unless the
        # operator's function chooses it.
        self.resolve_offline = self._resolve_offline
        if isinstance(settings.policy, PolicyConfig):
            self.resolve_offline = lru_cache(1024)(self._resolve_offline)

    async def process_request(
        self,
        body: bytes,
        dialect: Dialect,
        *,
        encoding: str = "",
        backend: BackendSource = None,
        policy: Policy | Placement | None = None,
        is_frame: bool = False,
    ) -> ProcessedRequest | None:
        """Rewrite `body` for `backend`, and call the `on_rewrite` hook.

        This suspends only if the sender of `backend` does.

        Args:
            encoding: The request's Content-Encoding.
            backend: The destination, if it is known.
            policy: Replaces every other source of a policy, for this request.
            is_frame: `body` is a WebSocket frame.

        Returns:
            None if `body` is no request, and must be forwarded as it is.

        Raises:
            RequestError: `body` exceeds a limit. Never raised in a dry run.
        """
        settings = self.settings
        try:
            request = parse_request(body, dialect, settings.max_body_size, encoding)
            if is_frame:
                if not dialect.is_request(request.body):
                    return None
                request.is_frame = True
            model = request.model
            if backend or policy is not None or len(model) > MAX_MODEL_NAME_LENGTH:
                backend = _select_backend(request, backend)
                load_options = get_load_options(request)
                resolution = await self.resolve_policy(
                    model, dialect.api, backend, load_options, policy
                )
                return await self.rewrite_request(
                    request, resolution, backend, load_options
                )
            # The default middleware's path, on which each call is measurable.
            resolution = self.resolve_offline(model, dialect.api)
            result = rewrite_request(request, resolution.policy, resolution.source)
        except BodyParseError:
            return None
        except RequestError as error:
            if self.should_reject(error):
                raise
            return None
        return self._finish_request(request, result, resolution, None)

    async def resolve_policy(
        self,
        model: str,
        api: str,
        backend: Backend | None,
        load_options: Json | None,
        policy: Policy | Placement | None = None,
    ) -> Resolution:
        """Return the policy for `model` on `api`: the first half of `process_request`.

        Args:
            load_options: The result of `get_load_options` for the request.
        """
        if policy is None:
            config = self.settings.get_policy_config(model, api)
        else:
            config = build_final_config(as_policy(policy), "set for this request")
        if backend and backend.model:
            model = backend.model
        return await self.resolver.resolve_policy(
            model, api, config, backend, load_options=load_options
        )

    async def rewrite_request(
        self,
        request: ParsedRequest,
        resolution: Resolution,
        backend: Backend | None,
        load_options: Json | None,
    ) -> ProcessedRequest:
        """Rewrite `request` under `resolution`: the second half of `process_request`.

        Raises:
            RequestError: A nested value exceeds a limit.
        """
        result = rewrite_request(request, resolution.policy, resolution.source)
        server = resolution.server
        if server and server.drops_old_turns and result and backend:
            from .fitting.overflow import hoist_on_overflow

            result, resolution = await hoist_on_overflow(
                result, resolution, backend, load_options
            )
        return self._finish_request(request, result, resolution, backend)

    def should_reject(self, error: RequestError) -> bool:
        """Return whether the client gets `error`. In a dry run, log it instead."""
        if self.settings.dry_run:
            self._warn(
                f"Dry run: would reject a request with {error.status} {error.code}"
            )
        return not self.settings.dry_run

    async def send_request[Response: BackendResponse](
        self,
        processed: ProcessedRequest,
        send_body: Callable[[bytes | None], Awaitable[Response]],
    ) -> tuple[ProcessedRequest, Response]:
        """Send `processed`, and again after a rejection if another policy may help.

        Args:
            send_body: Sends the client's request with a new body, or as it is if the
                body is None.

        Returns:
            The response for the client, and the version of the request that got it.
            Every other response is closed.
        """
        response = await send_body(processed.body)
        request, backend = processed.request, processed.backend
        if backend is None or not self._can_learn(processed.resolution, backend):
            return processed, response
        retry_response = None
        try:
            if not await response.detect_rejection():
                if response.status == 200:
                    self._learner.record_acceptance(request, processed.resolution)
                return processed, response

            processed.is_rejected = True
            handler = self._learner.create_retry_handler(
                request, processed.resolution, backend
            )
            while processed.is_rejected:
                retry = await handler.select_retry()
                if retry is None:
                    break
                resolution = replace(
                    processed.resolution,
                    policy=retry.policy,
                    source=PolicySource.LEARNED,
                )
                retried = await self.rewrite_request(
                    request, resolution, backend, get_load_options(request)
                )
                retry_response = await send_body(retried.body)
                retried.is_rejected = await retry_response.detect_rejection()
                is_accepted = retry_response.status == 200 and not retried.is_rejected
                if is_accepted or not retry.is_fallback:
                    processed = retried
                    response, retry_response = retry_response, response
                await retry_response.aclose()
        except BaseException:
            await response.aclose()
            if retry_response is not None:
                await retry_response.aclose()
            raise
        return processed, response

    async def learn_from_rejection(
        self, request: ParsedRequest, resolution: Resolution, backend: Backend
    ) -> None:
        """Correct `resolution` for later requests, if the host does the retrying."""
        if self._can_learn(resolution, backend):
            handler = self._learner.create_retry_handler(request, resolution, backend)
            await handler.learn_policy()

    @cached_property
    def _learner(self) -> PolicyLearner:
        from .fitting.learning.learner import PolicyLearner  # imports asyncio

        return PolicyLearner(self.resolver, self._log, self._on_learning_event)

    def _can_learn(self, resolution: Resolution, backend: Backend) -> bool:
        if self.settings.dry_run:
            return False
        return self._learner.can_learn(resolution, backend)

    def _resolve_offline(self, model: str, api: str, url: str = "") -> Resolution:
        config = self.settings.get_policy_config(model, api)
        return self.resolver.resolve_offline(model, api, config, url)

    def _finish_request(
        self,
        request: ParsedRequest,
        result: RewriteResult | None,
        resolution: Resolution,
        backend: Backend | None,
    ) -> ProcessedRequest:
        """Report `result` to the hook, and select the body to forward."""
        body = None
        if result is not None:
            if self.report_hook is not None:
                call_rewrite_hook(self.report_hook, result.report)
            if not self.settings.dry_run:
                body = result.body
        return ProcessedRequest(body, request, result, resolution, backend)

    def _report_dry_run(self, report: Report) -> None:
        self._warn(
            f"Dry run: would rewrite a {report.api} request for "
            f"{report.model[:200]!a} under {report.placement}: folded={report.folded} "
            f"hoisted={report.hoisted} noted={report.noted} renamed={report.renamed} "
            f"merged={report.merged} repaired={','.join(report.repaired) or 'none'}"
        )
        if self.settings.on_rewrite:
            self.settings.on_rewrite(report)


def _select_backend(request: ParsedRequest, source: BackendSource) -> Backend | None:
    backend = source(request.model) if callable(source) else source
    if backend and not getattr(request.body, request.dialect.items_field):
        # Ollama's request to unload a model has no conversation.
        return replace(backend, sender=None)
    return backend


def call_rewrite_hook(on_rewrite: Callable[[Report], object], report: Report) -> None:
    """Pass `report` to `on_rewrite`, and log any exception."""
    try:
        on_rewrite(report)
    except Exception as error:
        import logging  # a tenth of the package's import time

        logger = logging.getLogger("devrole_middleware")
        logger.error("on_rewrite raised %a; the request is still forwarded", error)
