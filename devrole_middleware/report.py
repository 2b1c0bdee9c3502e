"""The report of a rewrite. It holds indexes, counts and field names, but no text."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from .policy import Policy


class Move(NamedTuple):
    """The outcome for one instruction. Indexes refer to the list as it was sent."""

    source: int  # -1 for the request's `instructions` or `system` field
    action: str  # folded, hoisted, noted, renamed or removed
    spot: str = ""  # leading, system, turn start, turn end, result end or new turn
    target: int | None = None  # the index of the turn that holds the note


@dataclass(frozen=True)
class Report:
    """The changes to one request.

    Attributes:
        folded: Instructions that became a system message at the position of their run.
        hoisted: Later instructions that moved into the system prompt.
        noted: Instructions that became notes.
        renamed: Developer messages whose only change is the role `system`.
        merged: User turns that were merged into the previous turn.
        not_carried: Names of the instructions' fields that the result omits.
        moves: The outcome for each instruction that changed.
        seconds: The time taken to decompress, scan and write the body.
        repaired: The repairs that changed something; also `alternate` and
            `half-surrogates`.
        policy: The policy that was applied, as `str(Policy)` describes it.
        policy_source: operator, learned, render_endpoint, model_name, url or default.
            Empty for `rewrite()`, whose caller chooses the policy.
    """

    api: str
    model: str
    placement: str
    folded: int
    hoisted: int
    noted: int
    renamed: int
    merged: int
    not_carried: tuple[str, ...]
    moves: tuple[Move, ...]
    seconds: float
    repaired: tuple[str, ...] = ()
    policy: str = ""
    policy_source: str = ""


class ChangeLog(Struct, gc=False):
    """Collects the changes to a request, for its `Report`."""

    moves: list[Move] = []
    repair_names: list[str] = []
    not_carried: list[str] = []
    merged_count: int = 0

    def extend(self, other: ChangeLog) -> None:
        self.moves += other.moves
        self.repair_names += other.repair_names
        self.not_carried += other.not_carried
        self.merged_count += other.merged_count

    def build_report(
        self, api: str, model: str, policy: Policy, policy_source: str, seconds: float
    ) -> Report:
        names = self.repair_names
        lost_fields = self.not_carried
        fields: dict[str, Any] = {
            "api": api,
            "model": model,
            "placement": policy.placement,
            "folded": 0,
            "hoisted": 0,
            "noted": 0,
            "renamed": 0,
            "merged": self.merged_count,
            "not_carried": tuple(sorted(set(lost_fields))) if lost_fields else (),
            "moves": tuple(self.moves),
            "seconds": seconds,
            "repaired": tuple(dict.fromkeys(names)) if names else (),
            "policy": policy.description,
            "policy_source": str(policy_source),
        }
        for move in self.moves:
            action = move[1]  # faster than by name
            if action != "removed":
                fields[action] += 1
        # A frozen dataclass's `__init__` would take a tenth of a small request's time.
        report = object.__new__(Report)
        object.__setattr__(report, "__dict__", fields)
        return report
