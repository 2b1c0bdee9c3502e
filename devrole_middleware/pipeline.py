"""The request path of every entry point: parse, resolve the policy, rewrite."""

from collections.abc import Callable
from copy import replace
from time import monotonic

from msgspec import Struct

from .core.dialects import Dialect
from .core.report import Report
from .errors import BodyParseError, RequestError
from .fitting.backend import Backend
from .fitting.credentials import get_load_options
from .fitting.resolution import Resolution
from .fitting.resolver import PolicyResolver, log_info
from .policy import Placement, Policy, as_policy
from .request.parsing import ParsedRequest, parse_request
from .request.rewriting import RewriteResult, rewrite_request
from .settings import Settings, build_final_config

# A backend, or a function that selects one by the request's model.
type BackendSource = Backend | Callable[[str], Backend | None] | None


class ProcessedRequest(Struct, gc=False):
    """A request that has been through the pipeline.

    Attributes:
        body: The uncompressed body to forward. None to forward the original, which is
            always so in a dry run.
        result: The rewrite, also in a dry run. None if nothing changed.
    """

    body: bytes | None
    request: ParsedRequest
    result: RewriteResult | None
    resolution: Resolution


class Pipeline:
    """Applies `settings` to request bodies. Thread-safe.

    Args:
        log: Called with one line for each new choice of policy.
        clock: Returns the time in seconds, for the policy cache.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        log: Callable[[str], object] | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.settings = settings
        self._log = log or log_info
        self.resolver = PolicyResolver(fit=settings.fit, log=log, clock=clock)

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

        Args:
            encoding: The request's Content-Encoding.
            backend: The destination, if it is known.
            policy: Replaces every other source of a policy, for this request.
            is_frame: `body` is a WebSocket frame.

        Returns:
            None if `body` cannot be parsed and must be forwarded as it is.

        Raises:
            RequestError: `body` exceeds a limit. Never raised in a dry run.
        """
        settings = self.settings
        try:
            request = parse_request(body, dialect, settings.max_body_size, encoding)
            model, api = request.model, dialect.api
            if policy is None:
                config = settings.get_policy_config(model, api)
            else:
                config = build_final_config(as_policy(policy), "set for this request")
            backend = _select_backend(request, backend) if backend else None
            resolver = self.resolver
            resolution = resolver.get_cached_resolution(model, api, config, backend)
            if resolution is None:
                resolution = await resolver.resolve_policy(
                    model,
                    api,
                    config,
                    backend,
                    load_options=get_load_options(request),
                )
            result = rewrite_request(request, resolution.policy, is_frame=is_frame)
            server = resolution.server
            if server and server.drops_old_turns and result and backend:
                from .fitting.overflow import hoist_on_overflow

                result, resolution = await hoist_on_overflow(
                    result,
                    resolution,
                    backend,
                    load_options=get_load_options(request),
                )
        except BodyParseError:
            return None
        except RequestError as error:
            if not settings.dry_run:
                raise
            self._log(
                f"Dry run: would reject a request with {error.status} {error.code}"
            )
            return None
        if result and settings.on_rewrite:
            call_rewrite_hook(settings.on_rewrite, result)
        new_body = result.body if result and not settings.dry_run else None
        return ProcessedRequest(new_body, request, result, resolution)

    def rewrite_request(
        self,
        request: ParsedRequest,
        policy: Policy,
    ) -> RewriteResult | None:
        """Rewrite `request` under `policy`, and call the `on_rewrite` hook."""
        result = rewrite_request(request, policy)
        if result and self.settings.on_rewrite:
            call_rewrite_hook(self.settings.on_rewrite, result)
        return result


def _select_backend(request: ParsedRequest, source: BackendSource) -> Backend | None:
    backend = source(request.model) if callable(source) else source
    if backend and not getattr(request.body, request.dialect.items_field):
        # Ollama's request to unload a model has no conversation.
        return replace(backend, sender=None)
    return backend


def call_rewrite_hook(
    on_rewrite: Callable[[Report], object], result: RewriteResult
) -> None:
    """Pass the report of `result` to `on_rewrite`, and log any exception."""
    report = result.build_report()
    try:
        on_rewrite(report)
    except Exception as error:
        import logging  # a tenth of the package's import time

        logger = logging.getLogger("devrole_middleware")
        logger.error("on_rewrite raised %a; the request is still forwarded", error)
