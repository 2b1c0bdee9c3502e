"""mypy reports typos in code that uses the package's types."""

import subprocess
import sys

from .support.processes import ROOT

VALID_LINES = [
    "from devrole_middleware import Options, Policy, rewrite",
    "from devrole_middleware.body.records import Block, Item",
    "from devrole_middleware.apis.responses import ResponsesItem",
    "item, block, result = Item(), Block(), ResponsesItem()",
    'policy = Policy("hoist", repairs={"user-first"})',
    'rewritten: bytes = rewrite(b"", policy="inline")',
]
INVALID_LINES = [
    "item.rol",
    "block.tpye",
    "result.outptu = result.output",
    'policy.placement == "hoist_only"',
    "policy.alternate = True",
    'Policy("hoisst")',
    'Policy(repairs={"user_first"})',
    'Options(polcy="hoist")',
]


def test_mypy_reports_only_the_invalid_lines(tmp_path):
    lines = VALID_LINES + INVALID_LINES
    path = tmp_path / "usage.py"
    path.write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", path]  # Shares `make lint`'s cache.
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    error_line_numbers = {
        int(line.split(":")[1])
        for line in output.splitlines()
        if "usage.py:" in line and ": error:" in line
    }
    actual = [lines[number - 1] for number in sorted(error_line_numbers)]
    assert actual == INVALID_LINES, output
