"""Compares figures with `baselines.json`, and prints them at the end of the run."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

BASELINES_PATH = Path(__file__).with_name("baselines.json")

_lines_by_group = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption(
        "--update-baselines",
        action="store_true",
        help="write this run's figures to baselines.json instead of checking them",
    )


@pytest.fixture(scope="session")
def check_baseline(pytestconfig):
    """Return a function that fails if `cost` exceeds `tolerance` times its baseline."""
    baselines = json.loads(BASELINES_PATH.read_text())
    should_update = pytestconfig.getoption("--update-baselines")

    def check_cost(name, cost, *, tolerance):
        if should_update:
            baselines[name] = float(f"{cost:.3g}")
        assert name in baselines, "no baseline; run `make bench-update`"
        assert cost <= tolerance * baselines[name]

    yield check_cost
    if should_update:
        text = json.dumps(baselines, indent=2, sort_keys=True)
        BASELINES_PATH.write_text(text + "\n")


@pytest.fixture
def record_figure():
    def append_line(group, name, figure, remark=""):
        _lines_by_group[group].append(f"  {name:38}{figure:6.2f}x  {remark}".rstrip())

    return append_line


def pytest_terminal_summary(terminalreporter):
    for group, lines in _lines_by_group.items():
        terminalreporter.write_line("\n".join([group, *lines]))
