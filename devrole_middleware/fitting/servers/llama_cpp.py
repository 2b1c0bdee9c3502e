"""llama.cpp's llama-server: a single model, or router mode."""

from collections.abc import Hashable
from dataclasses import dataclass
from urllib.parse import quote

from ...conversion import Json
from ...policy import Policy
from ..backend import ProbeError
from ..probes import RenderResult
from .base import InferenceServer
from .llama_cpp_conversion import convert_messages_request, convert_responses_request
from .session import ProbeSession, get_field, require_prompt

_FINGERPRINT_FIELDS = (
    "chat_template",
    "chat_template_tool_use",
    "build_info",
    "modalities",
    "model_path",
)


@dataclass(frozen=True)
class LlamaCpp(InferenceServer):
    """Renders through `/apply-template`, which takes only the chat format.

    `/v1/messages/count_tokens` is not used: a count does not show the order of texts.

    Attributes:
        has_props_endpoint: False if a reverse proxy hides `/props`.
    """

    name = "llama.cpp"
    base_policy = Policy(stored=False, repairs={"billing-line", "item-types"})
    loads_on_demand = True
    supports_only_function_tools = True

    has_props_endpoint: bool = True

    def convert_request(self, request: Json, api: str) -> Json:
        if api == "messages":
            return convert_messages_request(request)
        if api == "responses":
            return convert_responses_request(request)
        return request

    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        prompt = await session.fetch_field("/apply-template", payload, "prompt")
        return require_prompt(prompt)

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        if not self.has_props_endpoint:
            return await super().fetch_fingerprint(session)
        model = quote(session.model, safe="")
        response = await session.send_request(f"/props?model={model}")
        properties = get_field(response)
        if not isinstance(properties, dict) or "chat_template" not in properties:
            raise ProbeError(f"HTTP {response.status} with no template from /props")
        return hash(repr([properties.get(name) for name in _FINGERPRINT_FIELDS]))
