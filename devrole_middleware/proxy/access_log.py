"""The proxy's log lines about requests, which never contain prompt text or a key."""

import logging
import re

from ..apis import DIALECTS
from ..errors import RequestError
from ..fitting.learning.advice import format_check_command
from ..fitting.learning.rejections import REJECTION_STATUSES
from ..fitting.resolution import TOOL_TEMPLATE_ADVICE, Limitation
from ..pipeline import ProcessedRequest
from ..request import RewriteResult, parse_request
from ..role_sequence import format_role_sequence
from .diagnostics import RejectionReason, find_rejection_cause, list_missing_features
from .logs import logger
from .upstream import Upstream

_AUTHENTICATION_STATUSES = (401, 403)
_MAX_MODEL_NAME_LENGTH = 100
# Any other path may contain an id or a key.
_LOGGABLE_PATH_PATTERN = re.compile(r"(/(v\d|[a-z_.-]{0,20})){1,5}")


class AccessLogger:
    """Logs each response of `upstream` that it is given, with advice for rejections.

    Args:
        dry_run: The original requests are forwarded, not the rewritten ones.
    """

    def __init__(self, upstream: Upstream, *, dry_run: bool) -> None:
        self._upstream = upstream
        self._dry_run = dry_run

    def log_response(
        self,
        status: int,
        processed: ProcessedRequest,
        *,
        rejection: RejectionReason | None,
        record_path: str = "",
    ) -> None:
        """Log the changes to `processed`, and a cause and advice if it was rejected.

        Args:
            rejection: None unless `status` is an error, or the body or first event of
                a 200 is.
            record_path: The file in which the request was saved, if any.
        """
        request = processed.request
        model = request.model[:_MAX_MODEL_NAME_LENGTH]
        api = request.dialect.api
        policy = processed.resolution.policy
        roles_before = format_role_sequence(request)
        roles_after = roles_before
        repair_names: tuple[str, ...] = ()
        if processed.result:
            roles_after = _format_rewritten_roles(processed.result)
            repair_names = processed.result.report.repaired

        is_rejected = rejection is not None
        outcome = _describe_response(status, is_rejected=is_rejected)
        cause = find_rejection_cause(rejection) if rejection else ""
        if cause:
            outcome += f" ({cause})"
        changes = f"placement {policy.placement}"
        if repair_names:
            changes += f", repairs {', '.join(repair_names)}"
        sentences = [
            f"{outcome}: {model!a} on {api}, {changes}; {roles_before} -> {roles_after}"
        ]
        if self._dry_run:
            sentences.append("Dry run: the original request was forwarded")
        if record_path:
            sentences.append(f"Saved as {record_path}")
        if is_rejected:
            sentences += self._list_advice(status, processed)
        fields: dict[str, object] = {
            "status": status,
            "model": model,
            "api": api,
            "policy": str(policy),
            "repaired": repair_names,
            "roles_before": roles_before,
            "roles_after": roles_after,
        }
        if cause:
            fields["cause"] = cause
        level = logging.WARNING if is_rejected else logging.INFO
        logger.log(level, "%s", ". ".join(sentences), extra={"fields": fields})

    def log_passthrough(self, status: int, method: str, path: str) -> None:
        """Log the response to a request that has no conversation to rewrite."""
        if not _LOGGABLE_PATH_PATTERN.fullmatch(path):
            path = "another route"
        logger.info(
            "%s: %s %s, not rewritten",
            _describe_response(status, is_rejected=status >= 400),
            method,
            path,
            extra={"fields": {"status": status}},
        )

    def _list_advice(self, status: int, processed: ProcessedRequest) -> list[str]:
        """List known causes of `status`. No unverified policy is ever suggested."""
        if status in _AUTHENTICATION_STATUSES:
            return ["Check the API key"]
        if status != 200 and status not in REJECTION_STATUSES:
            return []
        request = processed.request
        api = request.dialect.api
        resolution = processed.resolution
        missing_features = list_missing_features(processed)
        if missing_features:
            features = ", or ".join(missing_features)
            sentence = f"No policy lets this model render {features}"
            if Limitation.TOOL_RESULTS in missing_features:
                sentence += f" ({TOOL_TEMPLATE_ADVICE})"
            return [sentence]
        remedies = DIALECTS[api].list_advice(request.body, resolution.policy)
        url = self._upstream.base_url
        if self._upstream.query:
            url += "?QUERY"
        command = format_check_command(url, request.model, api)
        advice = [f"Try {remedy}" for remedy in remedies]
        advice.append(f"To test the backend, run: {command}")
        return advice


def _format_rewritten_roles(result: RewriteResult) -> str:
    try:
        return format_role_sequence(parse_request(result.body, result.request.dialect))
    except RequestError:  # the rewrite took the body past a limit of the parser
        return "unknown"


def _describe_response(status: int, *, is_rejected: bool) -> str:
    if not is_rejected:
        return f"Accepted with {status}"
    if status == 200:
        return "Rejected in a 200 response"
    return f"Rejected with {status}"
