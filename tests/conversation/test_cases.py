import json
from pathlib import Path

import pytest

from ..support.adapters import ADAPTERS
from ..support.conversations import format_messages

CASE_PATHS = sorted((Path(__file__).parents[1] / "cases").glob("*.jsonl"))
CASES = [
    json.loads(line) for path in CASE_PATHS for line in path.read_text().splitlines()
]


@pytest.mark.parametrize("step", [None, 1], ids=["whole", "byte by byte"])
@pytest.mark.parametrize("send_request", ADAPTERS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_adapter_forwards_expected_request(case, send_request, step):
    data = json.dumps(case["body"], indent=1).encode()
    actual = send_request(data, case["path"], step=step, **case.get("options", {}))
    assert actual.headers["content-length"] == str(len(actual.body))
    if case["expect"] == "untouched":
        assert actual.body == data
        return
    assert format_messages(actual.json) == case["expect"]
    for key in case["body"].keys() - {"messages", "input", "instructions", "system"}:
        assert actual.json[key] == case["body"][key]
    for text in case.get("keeps", ()):
        assert text in json.dumps(actual.json)
