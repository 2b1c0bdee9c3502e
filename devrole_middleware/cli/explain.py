"""`devrole explain`."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from copy import replace
from dataclasses import dataclass
from typing import IO, Any

import click
import msgspec

from ..apis import DIALECTS, Dialect, Json
from ..checking.client import CheckError, ProviderClient
from ..config.options import parse_placement
from ..conversation.model import INSTRUCTION_ROLES
from ..datasets.errors import InvalidRowError
from ..datasets.rows import parse_row
from ..errors import BodyParseError, BodyTooLargeError, ConfigError, RequestError
from ..fitting.backend import ProbeError
from ..fitting.credentials import get_load_options
from ..fitting.policy_config import PolicyConfig
from ..fitting.probes import Rejection, RenderResult
from ..fitting.probing import render_request
from ..fitting.templates.jinja import TemplateRenderer
from ..fitting.templates.sources import load_templates
from ..pipeline import Pipeline, ProcessedRequest
from ..policy import Policy
from ..proxy.client import open_client_session
from ..proxy.upstream import Upstream
from ..request import ParsedRequest
from .explanation import ExplanationPrinter
from .flags import add_option_flags, load_settings_from_flags
from .outline import list_conversations
from .terminal import CommandError, escape_control_characters

type _RenderRequest = Callable[[Json], Awaitable[RenderResult]]

# Under any other placement, the prompt is shown even if no policy fits the template.
_FITTED_PLACEMENTS = ("hoist", "inline", "hoist-all")


@add_option_flags
@click.command(short_help="Show how one request is rewritten.")
@click.argument("file", type=click.File("rb"), default="-")
@click.option(
    "--api",
    type=click.Choice(list(DIALECTS)),
    show_default="detected from the fields",
    help="The API of the request.",
)
@click.option(
    "--upstream",
    metavar="URL",
    help="Resolve the policy as serve would, and show that server's prompt.",
)
@click.option(
    "--full",
    "is_full",
    is_flag=True,
    help="Print every item and both whole prompts instead of short diffs.",
)
@click.option("--json", "as_json", is_flag=True, help="Print only the rewritten body.")
def explain(
    file: IO[bytes],
    api: str | None,
    upstream: str | None,
    *,
    is_full: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Show how the request body in FILE, or on standard input, is rewritten.

    With --template or --upstream, also show a diff of the prompt, and any rejection
    or dropped text. The upstream's API key is found as for `check`.
    """
    if os.environ.get("NO_COLOR"):
        click.get_current_context().color = False
    template = flags["template"]
    if parse_placement(flags["placement"] or "hoist") not in _FITTED_PLACEMENTS:
        flags["template"] = None
    settings = load_settings_from_flags(flags)
    settings = replace(settings, dry_run=False, on_rewrite=None)
    try:
        body = _read_body(file, settings.max_body_size)
        request = _parse_body(body, api or _get_recorded_api(file))
        explainer = _Explainer(
            Pipeline(settings, log=lambda line: None),
            body,
            request,
            template,
            None if as_json else ExplanationPrinter(request.dialect, is_full=is_full),
        )
        asyncio.run(explainer.explain_request(Upstream(upstream) if upstream else None))
    except UnicodeError as error:
        raise CommandError(f"the input is not UTF-8 text: {error}") from None
    except BodyParseError as error:
        message = "the input is not a JSON object, so it would be forwarded unchanged"
        raise CommandError(f"{message}: {error}") from None
    except (ConfigError, RequestError, CheckError) as error:
        raise CommandError(str(error)) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CommandError(f"the input is not a valid request: {error}") from None
    except RecursionError:
        raise CommandError("the input is nested too deeply") from None


def _read_body(file: IO[bytes], max_body_size: int) -> bytes:
    """Read `file`, which may be UTF-16 or have a BOM, as plain UTF-8."""
    data = file.read(max_body_size + 1)
    if len(data) > max_body_size:
        raise BodyTooLargeError(max_body_size)
    return data.decode(json.detect_encoding(data)).encode()


def _get_recorded_api(file: IO[bytes]) -> str | None:
    """Return the API in the name of a `serve --record` file: NAME.API.json."""
    file_name = str(getattr(file, "name", ""))
    return next((api for api in DIALECTS if file_name.endswith(f".{api}.json")), None)


def _parse_body(data: bytes, api: str | None) -> ParsedRequest:
    row = parse_row(data, DIALECTS[api] if api else None)
    if row.column_row:
        raise InvalidRowError("it is a dataset row; use `devrole rewrite`")
    row.validate_conversation()
    return row.request


@dataclass
class _Explainer:
    """One run of the command. `printer` is None under --json."""

    pipeline: Pipeline
    body: bytes
    request: ParsedRequest
    template: str | None
    printer: ExplanationPrinter | None

    async def explain_request(self, upstream: Upstream | None) -> None:
        if upstream is None:
            await self._explain_with_client(None)
            return
        async with open_client_session(upstream) as session:
            request = self.request
            client = ProviderClient(session, upstream, request.dialect, request.model)
            await self._explain_with_client(client)

    async def _explain_with_client(self, client: ProviderClient | None) -> None:
        dialect = self.request.dialect
        processed = await self.pipeline.process_request(
            self.body,
            dialect,
            backend=client.create_backend() if client else None,
        )
        assert processed is not None
        new_body = processed.body or self.body
        resolution = processed.resolution
        reason = client.redact_key(resolution.reason) if client else resolution.reason
        reason_line = escape_control_characters(f"Policy source: {reason}")
        if self.printer is None:
            if client:
                click.echo(reason_line, err=True)
            text = escape_control_characters(msgspec.json.format(new_body).decode())
            click.echo(text.encode())
            return

        click.echo(f"API: {dialect.api}, policy: {resolution.policy}\n{reason_line}")
        old_request = json.loads(bytes(self.request.data))
        new_request = json.loads(new_body)
        report = processed.result.report if processed.result else None
        self.printer.print_changes(old_request, new_request, report)
        renderers = await self._create_renderers(client, processed)
        for title, render in renderers.items():
            for old_part, new_part in zip(
                _split_batch(old_request, dialect),
                _split_batch(new_request, dialect),
                strict=True,
            ):
                await _print_prompts(
                    self.printer, title, render, old_part, new_part, dialect
                )

    async def _create_renderers(
        self, client: ProviderClient | None, processed: ProcessedRequest
    ) -> dict[str, _RenderRequest]:
        """Return each available renderer, by the title of its section."""
        renderers: dict[str, _RenderRequest] = {}
        request = processed.request
        sources = load_templates(self.template) if self.template else None
        if sources:
            renderers["Prompt"] = _create_template_renderer(
                TemplateRenderer(sources), request.dialect.api
            )
        if client is None:
            return renderers

        backend = client.create_backend()
        load_options = get_load_options(request)
        resolution = processed.resolution
        if resolution.policy_config.is_final:  # so the server was not identified
            resolution = await self.pipeline.resolver.resolve_policy(
                request.model,
                request.dialect.api,
                PolicyConfig(Policy()),
                backend,
                load_options=load_options,
            )

        async def render_with_server(body: Json) -> RenderResult:
            try:
                prompt = await render_request(resolution, backend, body, load_options)
            except ProbeError as error:
                message = f"{client.upstream.base_url} returned no prompt: {error}"
                raise CommandError(message) from None
            if isinstance(prompt, Rejection):
                return Rejection(client.redact_key(prompt.message))
            return prompt

        if resolution.server:
            renderers["The server's prompt"] = render_with_server
        else:
            click.echo(
                "\nNo render endpoint was found, so the server's prompt is unknown."
            )
        return renderers


def _create_template_renderer(renderer: TemplateRenderer, api: str) -> _RenderRequest:
    async def render_with_template(request: Json) -> RenderResult:
        return renderer.render_conversation(*DIALECTS[api].to_chat(request))

    return render_with_template


def _split_batch(request: Json, dialect: Dialect) -> list[Json]:
    return [
        request | {dialect.items_field: items}
        for items in list_conversations(request, dialect)
    ]


async def _print_prompts(
    printer: ExplanationPrinter,
    title: str,
    render: _RenderRequest,
    old_request: Json,
    new_request: Json,
    dialect: Dialect,
) -> None:
    old_prompt = await render(old_request)
    new_prompt = await render(new_request)
    if printer.is_full:
        printer.print_prompt(f"{title} as sent", old_prompt, old_request)
        printer.print_prompt(f"{title} after", new_prompt, new_request)
        return

    printer.print_title(title)
    printer.print_prompt_errors("As sent, it", old_prompt, old_request)
    if new_request != old_request:
        printer.print_prompt_errors("Rewritten, it", new_prompt, new_request)
    if isinstance(new_prompt, Rejection):
        return
    if isinstance(old_prompt, Rejection):
        turns = [
            item
            for item in old_request[dialect.items_field]
            if item.get("role") not in INSTRUCTION_ROLES
        ]
        old_prompt = await render(old_request | {dialect.items_field: turns})
        if isinstance(old_prompt, Rejection):
            old_prompt = ""
        else:
            click.echo("Compared with the request without its instructions:")
    printer.print_prompt_diff(old_prompt, new_prompt)
