"""The proxy's log lines about requests, which never contain prompt text or a key."""

import logging
import re

from ..apis import DIALECTS
from ..errors import RequestError
from ..fitting.learning.advice import format_check_command
from ..fitting.learning.rejections import REJECTION_STATUSES
from ..fitting.policy_search import Limitation
from ..pipeline import ProcessedRequest
from ..request import ParsedRequest, RewriteResult, parse_request
from ..role_sequence import format_role_sequence
from .logs import logger
from .upstream import Upstream

_AUTHENTICATION_STATUSES = (401, 403)
_MAX_MODEL_NAME_LENGTH = 100
# Any other path may contain an id or a key.
_LOGGABLE_PATH_PATTERN = re.compile(r"(/(v\d|[a-z_.-]{0,20})){1,5}")
# The roles and block types that need each feature. Quotes inside a JSON string are
# escaped, so a message's text cannot match.
_PATTERN_BY_LIMITATION = {
    Limitation.TOOL_RESULTS: re.compile(
        rb'"(tool|tool_result|(function|custom_tool)_call_output)"\s*[,}]'
    ),
    Limitation.IMAGES: re.compile(
        rb'"(image|image_url|input_image)"\s*[,}]|"images"\s*:\s*\[\s*"'
    ),
}


class AccessLogger:
    """Logs each response of `upstream` that it is given, with advice for rejections.

    Args:
        dry_run: The original requests are forwarded, not the rewritten ones.
    """

    def __init__(self, upstream: Upstream, *, dry_run: bool) -> None:
        self._upstream = upstream
        self._dry_run = dry_run
        self._logged_tool_types: set[str] = set()

    def log_response(
        self,
        status: int,
        processed: ProcessedRequest,
        *,
        is_rejected: bool,
        record_path: str = "",
    ) -> None:
        """Log the role sequences of `processed`, and advice if it was rejected.

        Args:
            is_rejected: `status` is an error, or the body or first event of a 200 is.
            record_path: The file in which the request was saved, if any.
        """
        request = processed.request
        model = request.model[:_MAX_MODEL_NAME_LENGTH]
        api = request.dialect.api
        policy = processed.resolution.policy
        roles_before = format_role_sequence(request)
        roles_after = roles_before
        if processed.result:
            roles_after = _format_rewritten_roles(processed.result)

        sentences = [
            f"{_describe_response(status, is_rejected=is_rejected)}: "
            f"{model!a} on {api}, policy {policy}; {roles_before} -> {roles_after}"
        ]
        if self._dry_run:
            sentences.append("Dry run: the original request was forwarded")
        if record_path:
            sentences.append(f"Saved as {record_path}")
        if is_rejected:
            sentences += self._list_advice(status, processed)
        fields = {
            "status": status,
            "model": model,
            "api": api,
            "policy": str(policy),
            "roles_before": roles_before,
            "roles_after": roles_after,
        }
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

    def log_ignored_tools(self, request: ParsedRequest, server_name: str) -> None:
        """Warn once about each type of non-function tool in `request`."""
        # Reading `request.body` scans the body again, which the other APIs can skip.
        if request.dialect.api != "responses":
            return
        converter = DIALECTS[request.dialect.api]
        tool_types = converter.find_non_function_tool_types(request.body)
        new_tool_types = tool_types - self._logged_tool_types
        if new_tool_types:
            self._logged_tool_types |= new_tool_types
            logger.warning(
                "A request has %s tools, which %s ignores: "
                "the model can call only function tools",
                " and ".join(sorted(new_tool_types)),
                server_name,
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
        missing_features = [
            limitation
            for limitation in resolution.limitations
            if _PATTERN_BY_LIMITATION[limitation].search(request.data)
        ]
        if missing_features:
            features = ", or ".join(missing_features)
            return [f"No policy lets this model render {features}"]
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
