"""The interface of an inference server that has a render endpoint."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar

from ...conversion import Json
from ...policy import Policy
from ..probes import Rejection, RenderResult, build_probe_request
from .session import ProbeSession

MODEL_LOAD_TIMEOUT_SECONDS = 300.0

_FINGERPRINT_SEQUENCES = ("SUAU", "DUUSAAU")


class ConversionError(Exception):
    """The server's converter rejects the request before the template sees it."""


@dataclass(frozen=True)
class InferenceServer(ABC):
    """A type of server, with what detection found out about one instance.

    Attributes:
        base_policy: What the server needs, whatever the model.
        loads_on_demand: The first request for a model may wait while it loads.
        supports_only_function_tools: Tools of other types are silently ignored.
        drops_old_turns: A prompt that exceeds the context loses its oldest turns.
    """

    name: ClassVar[str]
    base_policy: ClassVar[Policy] = Policy()
    loads_on_demand: ClassVar[bool] = False
    supports_only_function_tools: ClassVar[bool] = False
    drops_old_turns: ClassVar[bool] = False

    @abstractmethod
    def convert_request(self, request: Json, api: str) -> Json:
        """Convert `request` as the server does, for `render_payload`.

        Raises:
            ConversionError: The server's converter rejects `request`.
        """

    @abstractmethod
    async def render_payload(
        self, session: ProbeSession, payload: Json
    ) -> RenderResult:
        """Send a result of `convert_request` to the render endpoint."""

    async def render_request(
        self, session: ProbeSession, request: Json
    ) -> RenderResult:
        """Return the prompt for `request`, a body in the format of `session.api`."""
        try:
            payload = self.convert_request(request, session.api)
        except ConversionError as error:
            return Rejection(str(error))
        except LookupError, TypeError, AttributeError:
            return Rejection("the request does not have the API's format")
        return await self.render_payload(session, payload)

    async def fetch_configuration(self, session: ProbeSession) -> InferenceServer:
        """Return a copy with the settings that apply to the session's model and API."""
        return self

    async def fetch_fingerprint(self, session: ProbeSession) -> Hashable:
        """Return a value that is cheap to get, and changes if the template does.

        Models of one upstream that have equal fingerprints share a search result.
        """
        return session.model, await self.hash_sample_prompts(session)

    async def hash_sample_prompts(self, session: ProbeSession) -> int:
        prompts = await session.sender.gather(
            [
                self.render_payload(
                    replace(session, api="chat"),
                    self.convert_request(build_probe_request(sequence), "chat"),
                )
                for sequence in _FINGERPRINT_SEQUENCES
            ]
        )
        return hash(re.sub(r"\d", "", repr(prompts)))  # a template may print the time
