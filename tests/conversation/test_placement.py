"""Where each instruction goes, as the report gives it."""

import pytest

from ..support.conversations import APIS, build_request
from ..support.rewriting import capture_report

UNSTORED = {"store": False}


@pytest.mark.parametrize(
    ("role_sequence", "placement", "request_fields", "expected"),
    [
        ("SDNU", "inline", UNSTORED, "folded folded removed"),
        ("SD", "hoist", {}, "folded noted"),
        ("D", "hoist", {}, "folded"),
        ("D", "hoist", UNSTORED, "noted"),
        ("SD", "hoist", {"generate": False}, "folded folded"),
        ("DU", "hoist", {"previous_response_id": "resp_1"}, "noted"),
        ("DU", "hoist", {"instructions": "Persona"}, "folded noted"),
        ("USDINA", "hoist", UNSTORED, "noted hoisted noted removed"),
        ("USDA", "inline", UNSTORED, "noted noted"),
        ("UCTSD", "hoist-all", UNSTORED, "hoisted hoisted"),
        ("UADN", "hoist", UNSTORED, "noted noted"),
        ("UADA", "hoist", UNSTORED, "noted"),
        ("UADU", "hoist-only", UNSTORED, "hoisted"),
    ],
)
def test_action_depends_on_position_and_policy(
    role_sequence, placement, request_fields, expected
):
    request = build_request(role_sequence, "responses", **request_fields)
    report = capture_report(request, "responses", placement)
    assert [move.action for move in report.moves] == expected.split()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("role_sequence", "expected"),
    [
        ("USU", [(1, "turn end", 0)]),
        ("USA", [(1, "turn end", 0)]),
        ("UXSXA", [(2, "turn end", 0)]),
        ("UCTSU", [(3, "result end", 2)]),
        ("UASU", [(2, "turn start", 3)]),
        ("UAS", [(2, "new turn", None)]),
        ("UCSTDA", [(2, "result end", 3), (4, "result end", 3)]),
        ("UCASASCTT", [(3, "result end", 8), (5, "result end", 8)]),
        ("UASASCT", [(2, "new turn", None), (4, "new turn", None)]),
        ("UCSASAU", [(2, "new turn", None), (4, "new turn", None)]),
    ],
)
def test_note_position_depends_on_adjacent_turns(api, role_sequence, expected):
    report = capture_report(build_request(role_sequence, api), api, "inline")
    assert [(move.source, move.spot, move.target) for move in report.moves] == expected
