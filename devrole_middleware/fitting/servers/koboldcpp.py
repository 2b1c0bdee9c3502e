"""KoboldCpp, whose token-count route returns the prompt of a chat request."""

from collections.abc import Hashable
from dataclasses import dataclass

from ...conversion import CONVERTERS, Json
from ..probes import RenderResult
from .base import InferenceServer
from .session import ProbeSession, require_prompt


@dataclass(frozen=True)
class KoboldCpp(InferenceServer):
    """Serves one template under any model name. Other APIs are approximated."""

    name = "KoboldCpp"

    def convert_request(self, request: Json, api: str) -> Json:
        # No `tools`: without --jinja, KoboldCpp would run the model to choose one.
        messages, _ = CONVERTERS[api].to_chat(request)
        return {"messages": messages}

    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        path = "/api/extra/tokencount"
        return require_prompt(await session.fetch_field(path, payload, "prompt"))

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        return await self.hash_sample_prompts(session)
