"""Counts the uncached tokens of a session, and compares them with the goal."""

import json
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from .conversations import MARKER_PATTERN
from .servers import Prompt, RejectedError

TOLERANCE = 0.01


def count_common_prefix(first, second):
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


class Replay(NamedTuple):
    """The prompts of a session, up to the first request that has an error.

    Attributes:
        error: `rejected`, `loses text`, or empty.
        detail: The server's response, or the markers that do not appear once.
    """

    prompts: list[Prompt]
    error: str = ""
    detail: str = ""

    def count_uncached_tokens(self):
        token_lists = [[], *(prompt.tokens for prompt in self.prompts)]
        return sum(
            len(current) - count_common_prefix(previous, current)
            for previous, current in pairwise(token_lists)
        )

    def format_count(self):
        return self.error or f"{self.count_uncached_tokens():,}"


class Cell(NamedTuple):
    """The replays for one server, model family and client.

    Attributes:
        baseline: The session without late instructions, under `inline`.
    """

    direct: Replay
    default: Replay
    inline: Replay
    baseline: Replay

    @property
    def is_measured(self):
        return not (self.inline.error or self.baseline.error)

    def count_instruction_tokens(self):
        """Return the tokens that late instructions add, and their repeated tokens.

        A template can invalidate the cache by itself, as when it drops the last task's
        reasoning. An instruction inside that span is recomputed with or without the
        proxy. It counts as repeated if the baseline recomputes the adjacent text.
        """
        total_count = 0
        repeated_count = 0
        counts_by_marker = {}
        previous_text = ""
        for prompt, baseline in zip(
            self.inline.prompts, self.baseline.prompts, strict=True
        ):
            offset = count_common_prefix(previous_text, baseline.text)
            markers = MARKER_PATTERN.findall(baseline.text, offset)
            repeated_count += sum(counts_by_marker.get(name, 0) for name in markers)
            added_count = len(prompt.tokens) - len(baseline.tokens) - total_count
            counts_by_marker[markers[-1]] = added_count
            total_count += added_count
            previous_text = baseline.text
        return total_count, repeated_count

    def compute_excess(self):
        """Return the fraction by which `inline` exceeds its goal."""
        goal = self.baseline.count_uncached_tokens()
        goal += sum(self.count_instruction_tokens())
        return self.inline.count_uncached_tokens() / goal - 1

    def list_failures(self):
        failures = [
            f"{name}: {replay.error} at turn {len(replay.prompts)}: {replay.detail}"
            for name, replay in self._asdict().items()
            if replay.error and name != "direct"
        ]
        if not self.is_measured:
            return failures
        token_count = self.inline.count_uncached_tokens()
        if self.compute_excess() > TOLERANCE:
            failures.append("inline exceeds the goal")
        if not self.direct.error and token_count > self.direct.count_uncached_tokens():
            failures.append("inline exceeds direct")
        return failures


def replay_session(requests, render_request):
    """Render each of `requests`, and check that each of its markers appears once."""
    prompts = []
    for request in requests:
        body = json.dumps(request)
        try:
            prompt = render_request(body.encode())
        except RejectedError as error:
            return Replay(prompts, "rejected", str(error)[-300:])
        prompts.append(prompt)
        counts = Counter(MARKER_PATTERN.findall(prompt.text))
        markers = MARKER_PATTERN.findall(body)
        if wrong_markers := [marker for marker in markers if counts[marker] != 1]:
            return Replay(prompts, "loses text", " ".join(wrong_markers))
    return Replay(prompts)
