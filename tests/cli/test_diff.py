from difflib import SequenceMatcher

import click

from devrole_middleware.cli import diff


def test_long_diff_is_matched_in_bounded_windows(monkeypatch):
    lengths = []

    def create_matcher(is_junk, old_keys, new_keys):
        lengths.append(max(len(old_keys), len(new_keys)))
        return SequenceMatcher(is_junk, old_keys, new_keys)

    monkeypatch.setattr(diff, "SequenceMatcher", create_matcher)
    text = "\n".join(map(str, range(5_000)))
    lines = diff.format_diff(
        diff.split_lines(f"{text}\nlast"),
        diff.split_lines(f"first\n{text}"),
        width=80,
        unit="lines",
    )
    assert list(map(click.unstyle, lines)) == [
        "+ first",
        "  0",
        "  1",
        "  ... 4,996 unchanged lines",
        "  4998",
        "  4999",
        "- last",
    ]
    assert max(lengths) == 2_000
