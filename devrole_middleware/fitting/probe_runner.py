"""Renders probes under a policy, with as few requests as possible."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from msgspec import json

from ..apis import DIALECTS, Json
from ..policy import Policy
from .probes import (
    ARGUMENT_VALUE,
    MARKER_PATTERN,
    TOOL_DESCRIPTION,
    TOOLS,
    Probe,
    Rejection,
    RenderResult,
    build_probe,
    build_probe_request,
    build_probes,
    combine_probes,
    find_render_error,
    rewrite_body,
)

# Returns the prompt or the rejection of each request body, in the same order.
type RenderRequests = Callable[[list[Json]], Awaitable[list[RenderResult]]]

_MIN_COMBINED_PROBE_COUNT = 4
_MAX_UNSPLIT_PROBE_COUNT = 7
_MARKER_PATTERN = re.compile(MARKER_PATTERN.pattern.encode())


class ProbeRunner:
    """Renders each distinct body once, and remembers its result.

    Attributes:
        has_prompts: False if a result lists the markers, but is not a real prompt.
        requires_tools: The template fails on a request with no tools.
        supports_tools: The template renders tool calls and results.
        prints_arguments: It prints the arguments of a call, so a dropped call shows.
        tool_copy_count: How often it prints a tool's definition in a plain tool loop.
    """

    def __init__(
        self, render: RenderRequests, api: str, *, has_prompts: bool = True
    ) -> None:
        self._render = render
        self.api = api
        self.has_prompts = has_prompts
        self.requires_tools = False
        self.supports_tools = True
        self.prints_arguments = False
        self.tool_copy_count = 1
        self._results: dict[bytes, RenderResult] = {}
        self._errors: dict[bytes, str] = {}

    def is_applicable(self, probe: Probe) -> bool:
        has_results = any(message.get("role") == "tool" for message in probe.messages)
        if not self.supports_tools and (probe.tools or has_results):
            return False
        return not probe.apis or self.api in probe.apis

    def encode_probe(self, probe: Probe, policy: Policy | None = None) -> bytes:
        """Return the body that the backend receives for `probe` under `policy`."""
        if self.requires_tools and not probe.tools:
            probe = probe._replace(tools=TOOLS)
        if not DIALECTS[self.api].has_developer_role:
            messages = []
            for message in probe.messages:
                if message.get("role") == "developer":
                    message = message | {"role": "system"}
                messages.append(message)
            probe = probe._replace(messages=messages)
        body = json.encode(build_probe_request(probe, self.api))
        return rewrite_body(body, self.api, policy) if policy else body

    async def measure_tool_loop(self, policy: Policy) -> None:
        """Set `prints_arguments` and `tool_copy_count` from a plain tool loop."""
        prompt = await self._render_body(
            self.encode_probe(build_probe("UCTAU"), policy)
        )
        if isinstance(prompt, str):
            self.prints_arguments = ARGUMENT_VALUE in prompt
            self.tool_copy_count = max(1, prompt.count(TOOL_DESCRIPTION))

    async def detect_tool_definitions(self, policy: Policy) -> bool:
        """Return whether the template prints tools. Some do so, but render no call."""
        if self.supports_tools or not self.has_prompts:
            return self.supports_tools
        body = self.encode_probe(build_probe("U")._replace(tools=TOOLS), policy)
        prompt = await self._render_body(body)
        return isinstance(prompt, str) and TOOL_DESCRIPTION in prompt

    async def render_bodies(self, bodies: Sequence[bytes]) -> list[RenderResult]:
        new_bodies = [
            body for body in dict.fromkeys(bodies) if body not in self._results
        ]
        if new_bodies:
            results = await self._render([json.decode(body) for body in new_bodies])
            self._results.update(zip(new_bodies, results, strict=True))
        return [self._results[body] for body in bodies]

    async def find_body_errors(self, bodies: Sequence[bytes]) -> list[str]:
        """Return the render error of each of `bodies`; an empty string for none."""
        keys = [_get_structure(body) for body in bodies]
        new_bodies = {
            key: body
            for key, body in zip(keys, bodies, strict=True)
            if key not in self._errors
        }
        results = await self.render_bodies(list(new_bodies.values()))
        for (key, body), result in zip(new_bodies.items(), results, strict=True):
            error = find_render_error(result, json.decode(body), self.api)
            self._errors[key] = error or self._find_tool_error(body, result)
        return [self._errors[key] for key in keys]

    async def find_errors(self, probes: Sequence[Probe], policy: Policy) -> list[str]:
        """Return the render error of each of `probes` under `policy`."""
        bodies = [self.encode_probe(probe, policy) for probe in probes]
        errors = await self.find_body_errors(bodies)
        for index, (probe, body) in enumerate(zip(probes, bodies, strict=True)):
            if probe.verify_prompt and not errors[index]:
                errors[index] = self._verify_prompt(
                    probe, await self._render_body(body)
                )
        return errors

    async def is_rendered(self, probe: Probe, policy: Policy) -> bool:
        return not any(await self.find_errors([probe], policy))

    async def find_sequence_errors(
        self, role_sequences: Sequence[str], policy: Policy
    ) -> dict[str, str]:
        """Return the render error of each of `role_sequences` that fails.

        A sequence with calls is skipped if the template supports no tools.
        """
        role_sequences = [
            codes for codes in role_sequences if self.is_applicable(build_probe(codes))
        ]
        probes = build_probes(*role_sequences)
        errors = await self.find_errors(probes, policy)
        if policy.placement in ("off", "keep") and not any(errors):
            # Some servers rename `developer` before the template sees it.
            errors = await self.find_errors(probes, Policy("rename"))
        return _select_errors(role_sequences, errors)

    async def render_combined(self, probes: Sequence[Probe], policy: Policy) -> None:
        """Render the combinable `probes` in one request, and record those that pass."""
        probes_by_body = {}
        for probe in probes:
            if probe.is_combinable:
                body = self.encode_probe(probe, policy)
                if _get_structure(body) not in self._errors:
                    probes_by_body[body] = probe
        if len(probes_by_body) < _MIN_COMBINED_PROBE_COUNT:
            return
        combined_body, result, errors = await self._render_together(
            list(probes_by_body.values()), policy
        )
        has_tool_error = self._find_tool_error(combined_body, result)
        for (body, probe), error in zip(probes_by_body.items(), errors, strict=True):
            if not error and not (has_tool_error and probe.tools):
                self._errors[_get_structure(body)] = ""
                self._results[body] = result

    async def find_failing_probes(
        self, probes: Mapping[str, Probe], policy: Policy
    ) -> list[str]:
        """List the names of the `probes` that fail, with one request if possible.

        If the result does not show which ones fail, they are rendered in two halves,
        or alone if there are few.
        """
        if len(probes) > 1:
            _, result, errors = await self._render_together([*probes.values()], policy)
            failing_names = list(_select_errors(probes, errors))
            is_prompt = self.has_prompts and isinstance(result, str) and result != ""
            if is_prompt or not failing_names:
                return failing_names
        if len(probes) > _MAX_UNSPLIT_PROBE_COUNT:
            entries = list(probes.items())
            middle = (len(entries) - 1) // 2
            return [
                *await self.find_failing_probes(dict(entries[:middle]), policy),
                *await self.find_failing_probes(dict(entries[middle:]), policy),
            ]
        errors = await self.find_errors(list(probes.values()), policy)
        return list(_select_errors(probes, errors))

    async def _render_body(self, body: bytes) -> RenderResult:
        [result] = await self.render_bodies([body])
        return result

    async def _render_together(
        self, probes: Sequence[Probe], policy: Policy
    ) -> tuple[bytes, RenderResult, list[str]]:
        """Render `probes` in one body. Return it, its result and each probe's error."""
        combined_probe, prefixes = combine_probes(probes)
        body = self.encode_probe(combined_probe, policy)
        result = await self._render_body(body)
        request = json.decode(body)
        errors = []
        for probe, prefix in zip(probes, prefixes, strict=True):
            error = find_render_error(result, request, self.api, marker_prefix=prefix)
            errors.append(error or self._verify_prompt(probe, result))
        return body, result, errors

    def _find_tool_error(self, body: bytes, result: RenderResult) -> str:
        if isinstance(result, Rejection):
            return ""
        call_count = body.count(ARGUMENT_VALUE.encode())
        if self.prints_arguments and result.count(ARGUMENT_VALUE) < call_count:
            return "silently drops a tool call"
        tool_count = body.count(TOOL_DESCRIPTION.encode())
        if result.count(TOOL_DESCRIPTION) > tool_count * self.tool_copy_count:
            return "repeats a tool definition"
        return ""

    def _verify_prompt(self, probe: Probe, result: RenderResult) -> str:
        if probe.verify_prompt and self.has_prompts and isinstance(result, str):
            return "" if probe.verify_prompt(result) else "misattributes a tool result"
        return ""


def make_batch_renderer(render: Callable[[Json], RenderResult]) -> RenderRequests:
    """Adapt the blocking `render`, which takes one body, for `search_policy`."""

    async def render_requests(requests: list[Json]) -> list[RenderResult]:
        return [render(request) for request in requests]

    return render_requests


def _select_errors(names: Iterable[str], errors: list[str]) -> dict[str, str]:
    """Pair `names` with `errors`, and omit those whose error is empty."""
    return {name: error for name, error in zip(names, errors, strict=True) if error}


def _get_structure(body: bytes) -> bytes:
    """Erase the markers of `body`: bodies that differ only in them render alike."""
    return _MARKER_PATTERN.sub(b"mark", body)
