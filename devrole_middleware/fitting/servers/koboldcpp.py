"""KoboldCpp, whose token-count route returns the prompt of a chat request."""

from dataclasses import dataclass

from ...apis import Json
from ..probes import RenderResult
from .base import InferenceServer
from .emulation import ConverterEmulation
from .session import ProbeSession, require_prompt


class _KoboldCppEmulation(ConverterEmulation):
    """Follows `transform_genparams` in `koboldcpp.py`."""

    joins_texts = True
    keeps_references = False

    def get_reasoning(self, item: Json) -> str:
        return ""

    def continues_turn(self, turn: Json, field: str) -> bool:
        return field == "tool_calls" and field in turn


@dataclass(frozen=True)
class KoboldCpp(InferenceServer):
    """Renders through `/api/extra/tokencount`."""

    name = "KoboldCpp"
    emulation = _KoboldCppEmulation()
    ignores_model_name = True

    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        # No `tools`: without --jinja, KoboldCpp would run the model to choose one.
        payload = {"messages": payload["messages"]}
        prompt = await session.fetch_field("/api/extra/tokencount", payload, "prompt")
        return require_prompt(prompt)
