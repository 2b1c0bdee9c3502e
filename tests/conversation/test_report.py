import pytest

from devrole_middleware import Policy

from ..support.adapters import send_asgi_request
from ..support.conversations import build_request, encode_json, find_markers
from ..support.rewriting import capture_report


def test_report_counts_actions_and_holds_no_text():
    body = build_request("SDUDUSUN", "messages")
    body["messages"][5]["x_vendor"] = 1
    report = capture_report(body, "messages")
    assert (report.api, report.model, report.placement) == ("messages", "m", "hoist")
    assert (
        report.folded,
        report.hoisted,
        report.noted,
        report.renamed,
        report.merged,
    ) == (2, 1, 1, 0, 1)
    assert (report.not_carried, report.repaired) == (("x_vendor",), ())
    assert 0 < report.seconds < 60
    assert not find_markers(repr(report))


def test_unchanged_request_has_no_report():
    reports = []
    send_asgi_request(encode_json(build_request("SU")), on_rewrite=reports.append)
    assert reports == []


@pytest.mark.parametrize(
    ("role_sequence", "policy", "moves"),
    [
        (
            "DUD",
            "hoist",
            [(0, "folded", "leading", None), (2, "hoisted", "leading", None)],
        ),
        ("UD", "hoist", [(1, "hoisted", "leading", None)]),
        ("SUSUN", "hoist", [(2, "noted", "turn end", 1), (4, "removed", "", None)]),
        (
            "ASUAS",
            "hoist",
            [(1, "noted", "turn start", 2), (4, "noted", "new turn", None)],
        ),
        ("UCITU", "hoist", [(2, "noted", "result end", 3)]),
        (
            "USS",
            "hoist-only",
            [(1, "folded", "system", None), (2, "folded", "system", None)],
        ),
        ("SDUD", "rename", [(1, "renamed", "", None), (3, "renamed", "", None)]),
        ("EEUS", Policy(repairs={"empty-turns"}), [(3, "noted", "turn end", 2)]),
        ("UOS", Policy(repairs={"orphan-results"}), [(2, "noted", "turn end", None)]),
        ("SUU", Policy(alternate=True), []),
    ],
)
def test_moves_use_original_indexes(role_sequence, policy, moves):
    assert (
        list(capture_report(build_request(role_sequence), policy=policy).moves) == moves
    )


def test_system_field_has_source_index_minus_one():
    policy = Policy(system_role=False, repairs={"empty-turns"})
    assert capture_report(
        build_request("EU", "messages", system="s"), "messages", policy
    ).moves == ((-1, "noted", "turn start", 1),)


def test_merges_and_repairs_accumulate_over_batch():
    rows = [
        build_request(role_sequence)["messages"]
        for role_sequence in ("UUSUUU", "AUU", "A")
    ]
    report = capture_report(
        {"messages": rows, "user": "\ud83d"}, policy=Policy(alternate=True)
    )
    assert (report.merged, report.repaired) == (
        5,
        ("half-surrogates", "alternate", "user-first"),
    )


def test_not_carried_lists_block_field_lost_in_string():
    assert capture_report(
        build_request("KDU", "responses", store=False), "responses"
    ).not_carried == ("cache_control",)
    assert (
        capture_report(build_request("KDU", "messages"), "messages").not_carried == ()
    )


def test_not_carried_lists_overwritten_and_dropped_fields():
    body = build_request("SDUSS")
    for index, fields in enumerate(
        [{"a": 1, "b": 1}, {"a": 2, "b": 1}, {}, {"c": 1}, {"d": 1}]
    ):
        body["messages"][index] |= fields
    assert capture_report(body).not_carried == ("a", "c", "d")
    assert capture_report(body, policy="hoist-only").not_carried == ("a",)
    body["messages"][1:3] = body["messages"][2:3]
    assert capture_report(body).not_carried == ("c", "d")
