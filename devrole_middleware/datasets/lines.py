"""Rewrites one line of a JSONL file: a batch request or a row."""

from collections.abc import Callable
from copy import replace
from functools import lru_cache

from msgspec import Raw

from ..apis import DIALECTS, Dialect
from ..body.records import encode_json
from ..body.values import DECODE_ERRORS, decode_string, get_json_type
from ..errors import BodyParseError, RequestError
from ..pipeline import Pipeline, call_rewrite_hook
from ..policy import Policy
from ..settings import Settings
from .detection import CHAT
from .errors import InvalidRowError
from .rows import Row, parse_row, rewrite_row

_ANTHROPIC_URL = (
    "https://api.anthropic.com"  # it selects a policy, and is never contacted
)


class LineRewriter:
    """Rewrites the lines of one file.

    Args:
        dialect: The API of lines that do not name one; None to detect it.
        log: Called with one line for each model whose name selects a policy.
    """

    def __init__(
        self,
        settings: Settings,
        dialect: Dialect | None = None,
        *,
        log: Callable[[str], object] | None = None,
    ) -> None:
        self._pipeline = Pipeline(settings, log=log, log_dry_runs=False)
        self._dialect = dialect
        # A file's lines mostly share one API, so this saves a scan on each.
        self._previous_dialect = CHAT

    def rewrite_line(self, line: bytes) -> bytes | None:
        """Return the new line, or None if `line` needs no change.

        Raises:
            InvalidRowError: The line must be reported and passed on.
        """
        try:
            row = self._parse_row(line, self._dialect)
            if not row.has_conversation():
                for envelope_field in ("body", "params"):
                    if get_json_type(row.fields.get(envelope_field)) is dict:
                        return self._rewrite_batch_line(row, envelope_field)
            return self._rewrite_bare_line(row)
        except (BodyParseError, *DECODE_ERRORS) as error:
            raise InvalidRowError(
                f"cannot be parsed as a JSON object ({error})"
            ) from None
        except RequestError as error:
            raise InvalidRowError(str(error).removesuffix(".")) from None
        except RecursionError:
            raise InvalidRowError("nested too deeply") from None

    def _parse_row(self, data: bytes, dialect: Dialect | None) -> Row:
        row = parse_row(data, dialect, self._previous_dialect)
        if dialect is None:
            self._previous_dialect = row.request.dialect
        return row

    def _rewrite_bare_line(self, row: Row) -> bytes | None:
        row.validate_conversation()
        is_training_row = row.is_training_row()
        resolution = self._pipeline.resolve_offline(
            row.request.model, row.request.dialect.api
        )
        policy = resolution.policy
        if (
            is_training_row
            and "placement" not in resolution.policy_config.explicit_fields
        ):
            policy = _remove_hoisting(policy)
        return self._rewrite_row(
            row, policy, resolution.source, is_training_row=is_training_row
        )

    def _rewrite_batch_line(self, envelope: Row, envelope_field: str) -> bytes | None:
        dialect = self._dialect
        url = decode_string(envelope.fields.get("url"))
        if envelope_field == "params":
            dialect = DIALECTS["messages"]
        elif url:
            dialect = self._pipeline.settings.routes.match(url.partition("?")[0])
            if dialect is None:
                return None  # another route, such as embeddings

        row = self._parse_row(bytes(envelope.fields[envelope_field]), dialect)
        if dialect is None and "messages" not in row.fields and not row.has_roles():
            return None  # with no URL, an embeddings request looks like Responses
        row.validate_conversation()
        model = row.request.model
        is_claude = envelope_field == "params" and model.startswith("claude")
        backend_url = _ANTHROPIC_URL if is_claude else ""
        resolution = self._pipeline.resolve_offline(
            model, row.request.dialect.api, backend_url
        )
        policy = resolution.policy
        row.column_row = None  # a batch request's other fields are not conversations
        body = self._rewrite_row(row, policy, resolution.source, is_training_row=False)
        if body:
            return encode_json(envelope.fields | {envelope_field: Raw(body)})
        if envelope.request.had_lone_surrogates and policy.placement != "off":
            return bytes(envelope.request.data)
        return None

    def _rewrite_row(
        self, row: Row, policy: Policy, policy_source: str, *, is_training_row: bool
    ) -> bytes | None:
        body, results = rewrite_row(row, policy, is_training_row=is_training_row)
        if self._pipeline.report_hook:
            for result in results:
                report = replace(result.report, policy_source=str(policy_source))
                call_rewrite_hook(self._pipeline.report_hook, report)
        return body  # type: ignore[no-any-return]


@lru_cache
def _remove_hoisting(policy: Policy) -> Policy:
    """Return `policy` with a placement that moves no instruction ahead of an answer."""
    if policy.placement in ("hoist", "hoist-only", "hoist-all"):
        return replace(policy, placement="inline")
    return policy
