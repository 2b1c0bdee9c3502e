"""llama.cpp's llama-server: a single model, or router mode."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from ...apis import Json
from ...policy import Policy
from ..backend import ProbeError
from ..probes import RenderResult
from .base import InferenceServer
from .emulation import ConverterEmulation
from .session import ProbeSession, get_field, require_prompt

_FINGERPRINT_FIELDS = (
    "chat_template",
    "chat_template_tool_use",
    "build_info",
    "modalities",
    "model_path",
)
_COUNT_PATHS = {
    "messages": "/v1/messages/count_tokens",
    "responses": "/v1/responses/input_tokens",  # older builds lack it
}


class _LlamaCppEmulation(ConverterEmulation):
    """Follows `tools/server/server-chat.cpp`."""

    puts_results_first = False
    requires_call_ids = True

    def append_item(self, messages: list[Json], item: Json) -> None:
        if isinstance(item.get("content"), str):
            item = item | {"content": [{"type": "text", "text": item["content"]}]}
        super().append_item(messages, item)

    def get_reasoning(self, item: Json) -> Any:
        return item["content"][0]["text"]


@dataclass(frozen=True)
class LlamaCpp(InferenceServer):
    """Renders through `/apply-template`, which takes only the chat format.

    Attributes:
        has_props_endpoint: False if a reverse proxy hides `/props`.
    """

    name = "llama.cpp"
    emulation = _LlamaCppEmulation()
    # It ignores the name in `tool_choice`, which no prompt shows.
    base_policy = Policy(
        stored=False, repairs={"billing-line", "item-types", "tool-choice"}
    )
    loads_on_demand = True
    supports_only_function_tools = True

    has_props_endpoint: bool = True

    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        prompt = await session.fetch_field("/apply-template", payload, "prompt")
        return require_prompt(prompt)

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        count_path = _COUNT_PATHS.get(session.api)
        if count_path and await session.has_route(count_path):
            return await self.verify_emulation(session, count_path)
        return self

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        if not self.has_props_endpoint:
            return await super().fetch_fingerprint(session)
        model = quote(session.model, safe="")
        response = await session.send_request(f"/props?model={model}")
        properties = get_field(response)
        if not isinstance(properties, dict) or "chat_template" not in properties:
            raise ProbeError(f"HTTP {response.status} with no template from /props")
        return hash(repr([properties.get(name) for name in _FINGERPRINT_FIELDS]))
