"""Rewrites one line of a JSONL file: a batch request or a row."""

from collections.abc import Callable

from msgspec import Raw

from ..core.dialects import DIALECTS, Dialect
from ..core.records import DECODE_ERRORS, decode_string, encode_json, is_object
from ..errors import BodyParseError, RequestError
from ..fitting.backend import Backend
from ..fitting.blocking import run_blocking
from ..fitting.resolver import PolicyResolver
from ..policy import Policy
from ..request.parsing import ParsedRequest
from ..request.rewriting import rewrite_request
from ..settings import Settings
from .detection import CHAT
from .errors import InvalidRowError
from .rows import Row, parse_row, rewrite_row
from .training import remove_hoisting

# Never contacted: with no `sender`, only the URL selects the policy.
_ANTHROPIC: Backend = Backend("https://api.anthropic.com", None)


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
        self._resolver = PolicyResolver(fit=settings.fit, log=log)
        self._settings = settings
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
                    if is_object(row.fields.get(envelope_field)):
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
        policy = self._resolve_policy(row.request, is_training_row=is_training_row)
        body, _ = rewrite_row(row, policy, is_training_row=is_training_row)
        return body

    def _rewrite_batch_line(self, envelope: Row, envelope_field: str) -> bytes | None:
        dialect = self._dialect
        url = decode_string(envelope.fields.get("url"))
        if envelope_field == "params":
            dialect = DIALECTS["messages"]
        elif url:
            dialect = self._settings.routes.match(url.partition("?")[0])
            if dialect is None:
                return None  # another route, such as embeddings

        row = self._parse_row(bytes(envelope.fields[envelope_field]), dialect)
        if dialect is None and "messages" not in row.fields and not row.has_roles():
            return None  # with no URL, an embeddings request looks like Responses
        row.validate_conversation()
        is_claude = envelope_field == "params" and row.request.model.startswith(
            "claude"
        )
        policy = self._resolve_policy(row.request, _ANTHROPIC if is_claude else None)
        result = rewrite_request(row.request, policy)
        if result:
            return encode_json(envelope.fields | {envelope_field: Raw(result.body)})
        if envelope.request.had_lone_surrogates and policy.placement != "off":
            return bytes(envelope.request.data)
        return None

    def _resolve_policy(
        self,
        request: ParsedRequest,
        backend: Backend | None = None,
        *,
        is_training_row: bool = False,
    ) -> Policy:
        api = request.dialect.api
        config = self._settings.get_policy_config(request.model, api)
        resolution = run_blocking(
            self._resolver.resolve_policy(request.model, api, config, backend)
        )
        policy = resolution.policy
        if is_training_row and "placement" not in config.explicit_fields:
            return remove_hoisting(policy)
        return policy
