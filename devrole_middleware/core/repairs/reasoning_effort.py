"""`reasoning-effort`: replaces an effort level that the backend rejects."""

from collections.abc import Set

from msgspec import Raw

from ...policy import EFFORT_LEVELS
from ..records import ABSENT, decode_fields, decode_string
from .base import RepairResult
from .raw_values import encode_raw, set_path
from .views import Conversation

# The first path of each API is its standard one.
EFFORT_PATHS_BY_API: dict[str, list[tuple[str, ...]]] = {
    "chat": [
        ("reasoning_effort",),
        ("reasoning", "effort"),
        ("chat_template_kwargs", "reasoning_effort"),
    ],
    "responses": [("reasoning", "effort")],
    "messages": [("output_config", "effort")],
    "ollama": [("think",)],
}


def repair_effort_level(conversation: Conversation) -> RepairResult | None:
    body = conversation.body
    accepted_levels = conversation.policy.effort_levels
    is_changed = False
    for field, *path in EFFORT_PATHS_BY_API[conversation.dialect.api]:
        value: Raw = getattr(body, field)
        level = decode_string(decode_fields(value).get(path[0]) if path else value)
        if level in accepted_levels or level not in EFFORT_LEVELS:
            continue
        nearest_levels = sort_by_distance(accepted_levels, level)
        new_value = encode_raw(nearest_levels[0]) if nearest_levels else ABSENT
        setattr(body, field, set_path(value, path, new_value) if path else new_value)
        is_changed = True
    return RepairResult(conversation.items) if is_changed else None


def sort_by_distance(levels: Set[str], requested_level: str) -> list[str]:
    """Sort `levels` by distance from `requested_level`; on a tie, higher first.

    `none` is last, because it turns reasoning off.
    """
    requested_rank = EFFORT_LEVELS.index(requested_level)

    def get_sort_key(level: str) -> tuple[bool, int, int]:
        rank = EFFORT_LEVELS.index(level)
        return level == "none", abs(rank - requested_rank), -rank

    return sorted(levels, key=get_sort_key)
