"""The interface of an inference server that has a render endpoint."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from msgspec import json

from ...apis import DIALECTS, Json
from ...policy import Policy
from ..backend import ProbeError
from ..probes import (
    ARGUMENT_VALUE,
    MARKER_PATTERN,
    Rejection,
    RenderResult,
    build_probe_request,
    find_markers,
)
from .emulation import CONVERSION_ERRORS, ConverterEmulation
from .session import ProbeSession

_FINGERPRINT_SEQUENCES = ("SUAU", "DUUSAAU")
_VERIFICATION_SEQUENCES = ("SUXTAU", "UPTTU", "KUASU")
_PLAIN_TYPES = {
    *("text", "tool_use", "tool_result"),
    *("message", "input_text", "output_text", "function_call", "function_call_output"),
}
_PADDING_WORD = " the"  # one token in every model's vocabulary
_PADDING_TOKEN_COUNT = 8


@dataclass(frozen=True)
class InferenceServer(ABC):
    """A type of server, with what detection found out about one instance.

    Attributes:
        base_policy: What the server needs, whatever the model.
        loads_on_demand: The first request for a model may wait while it loads.
        supports_only_function_tools: Tools of other types are silently ignored.
        ignores_model_name: It serves one template under any model name.
        drops_old_turns: A prompt that exceeds the context loses its oldest turns.
        path_prefix: The server's path below the upstream, if that is llama-swap.
        served_model: The server's own name for the model, if it is not the client's.
        count_path: The route that counts the tokens of a request in the session's API,
            with the server's own converter. Empty if there is none.
        is_emulation_verified: That route agreed with the emulation on an agent's loop.
    """

    name: ClassVar[str]
    emulation: ClassVar[ConverterEmulation]
    base_policy: ClassVar[Policy] = Policy()
    loads_on_demand: ClassVar[bool] = False
    supports_only_function_tools: ClassVar[bool] = False
    ignores_model_name: ClassVar[bool] = False
    drops_old_turns: ClassVar[bool] = False

    path_prefix: str = ""
    served_model: str = ""
    count_path: str = ""
    is_emulation_verified: bool = False

    @abstractmethod
    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        """Send `payload`, a result of `convert_request`, to the render endpoint."""

    def bind_session(self, session: ProbeSession) -> ProbeSession:
        """Return the upstream's `session` with this server's URL and model name."""
        if not self.path_prefix:
            return session
        return session.bind_to_llama_swap(self.path_prefix, self.served_model)

    def convert_request(self, request: Json, api: str) -> Json:
        """Convert `request` as the server does. Raises one of `CONVERSION_ERRORS`."""
        return self.emulation.convert_request(request, api)

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        """Return a copy with the settings that apply to the session's model and API."""
        return self

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        """Return a value that is cheap to get, and changes if the template does.

        Models of one upstream that have equal fingerprints share a search result.
        """
        session = replace(session, api="chat")
        renders = [
            self.render_payload(session, build_probe_request(sequence))
            for sequence in _FINGERPRINT_SEQUENCES
        ]
        prompts = await session.sender.gather(renders)
        text = re.sub(r"\d", "", repr(prompts))  # a template may print the time
        return hash(text if self.ignores_model_name else (session.model, text))

    async def render_request(
        self, session: ProbeSession, request: Json
    ) -> RenderResult:
        """Return the prompt for `request`, a body in the format of `session.api`.

        The route at `count_path` overrules the emulation. A count costs the server more
        than a render, so it is skipped if a verified emulation renders a request that
        has only texts, calls and results.
        """
        prompt = await self._render_emulated(session, request)
        is_trusted = self.is_emulation_verified and isinstance(prompt, str)
        if not self.count_path or (is_trusted and _is_plain(request, session.api)):
            return prompt
        if is_trusted and set(find_markers(request)) <= set(find_markers(prompt)):
            token_count = await self._count_request_tokens(session, request)
            return token_count if isinstance(token_count, Rejection) else prompt
        return await self._correct_prompt(session, request, prompt)

    async def verify_emulation(self, session: ProbeSession, count_path: str) -> Self:
        """Return a copy that uses `count_path`, after comparing the emulation to it."""
        server = replace(self, count_path=count_path)

        async def is_emulated_correctly(role_sequence: str) -> bool:
            request = build_probe_request(role_sequence, session.api)
            request.pop("tools", None)  # their definitions would dominate the cost
            prompt = await server._render_emulated(session, request)
            result = await server._correct_prompt(session, request, prompt)
            if isinstance(prompt, Rejection):
                return isinstance(result, Rejection)
            return result == prompt

        checks = [is_emulated_correctly(codes) for codes in _VERIFICATION_SEQUENCES]
        is_verified = all(await session.sender.gather(checks))
        return replace(server, is_emulation_verified=is_verified)

    async def _render_emulated(
        self, session: ProbeSession, request: Json
    ) -> RenderResult:
        try:
            payload = self.convert_request(request, session.api)
        except CONVERSION_ERRORS:
            return Rejection(f"{self.name} cannot convert the request")
        return await self.render_payload(session, payload)

    async def _correct_prompt(
        self, session: ProbeSession, request: Json, prompt: RenderResult
    ) -> RenderResult:
        """Return the emulated `prompt` if the server renders as many markers.

        Otherwise return the server's rejection, or a stand-in for its prompt: the body
        of `request` if it renders every marker, and an empty string if it does not.
        That body has the calls' arguments only if the server renders them.
        """
        token_count = await self._count_request_tokens(session, request)
        if isinstance(token_count, Rejection):
            if isinstance(prompt, Rejection):  # a 500 from both routes is not transient
                return Rejection(token_count.message)
            return token_count

        async def count_paddings(padded_body: str) -> int:
            count = await self._count_request_tokens(session, json.decode(padded_body))
            if isinstance(count, Rejection):
                raise ProbeError("it accepts a request, but not with longer texts")
            return round((count - token_count) / _PADDING_TOKEN_COUNT)

        # The padding goes inside each marker, so the tokens around it do not change.
        body = json.encode(request).decode()
        padding = _PADDING_WORD * _PADDING_TOKEN_COUNT
        padded_body, marker_count = MARKER_PATTERN.subn(
            lambda match: match[0].replace("mark", "mark" + padding), body
        )
        rendered_count = await count_paddings(padded_body)
        if isinstance(prompt, str) and rendered_count == len(find_markers(prompt)):
            return prompt
        if not marker_count:
            raise ProbeError("it accepts the request, but its prompt is not available")
        if rendered_count < marker_count:
            return ""
        padded_body = body.replace(ARGUMENT_VALUE, ARGUMENT_VALUE + padding)
        if await count_paddings(padded_body) < body.count(ARGUMENT_VALUE):
            return body.replace(ARGUMENT_VALUE, "")
        return body

    async def _count_request_tokens(
        self, session: ProbeSession, request: Json
    ) -> int | Rejection:
        count = await session.fetch_field(self.count_path, request, "input_tokens")
        if not isinstance(count, int | Rejection):
            raise ProbeError(f"the response of {self.count_path} has no input_tokens")
        return count


def list_block_types(request: Json, api: str) -> list[str]:
    """List the `type` of each item and block in the conversation of `request`."""
    items = json.encode(request[DIALECTS[api].items_field]).decode()
    return re.findall(r'"type":"(\w+)"', items)


def _is_plain(request: Json, api: str) -> bool:
    dialect = DIALECTS[api]
    if dialect.get_effort_level(request) or "tool_choice" in request:
        return False
    for tool in request.get("tools") or ():
        if not (tool.get("description") and tool.get(dialect.schema_field)):
            return False
    return set(list_block_types(request, api)) <= _PLAIN_TYPES
