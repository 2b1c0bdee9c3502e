"""docs/repairs.md lists every repair and every placeholder."""

import pytest

from devrole_middleware.policy import REPAIR_NAMES
from devrole_middleware.repairs.content import REMOVED_FILE, REMOVED_IMAGE
from devrole_middleware.repairs.tool_results import MISSING_RESULT, MOVED_IMAGE

from ..support.processes import ROOT

MANUAL = (ROOT / "docs/repairs.md").read_text()


@pytest.mark.parametrize(
    "name", [*REPAIR_NAMES, MISSING_RESULT, MOVED_IMAGE, REMOVED_IMAGE, REMOVED_FILE]
)
def test_manual_has_table_cell_for_name(name):
    assert f"| `{name}` |" in MANUAL
