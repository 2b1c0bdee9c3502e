import pytest

from devrole_middleware.fitting.probes import (
    TOOLS,
    build_probe,
    build_probes,
    combine_probes,
    describe_roles,
    find_markers,
)


def build_expected_calls(content, *call_ids):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [
        {"id": each, "type": "function", "function": function} for each in call_ids
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def test_build_probe_gives_each_text_a_unique_marker():
    probe = build_probe("SLUE")
    blocks = [{"type": "text", "text": text} for text in ("mark1l1", "mark1l2")]
    assert probe.messages == [
        {"role": "system", "content": "mark0s1"},
        {"role": "developer", "content": blocks},
        {"role": "user", "content": "mark2u1"},
        {"role": "assistant", "content": ""},
    ]
    assert probe.tools == ()


def test_build_probe_pairs_results_with_calls():
    probe = build_probe("PTTXTO")
    assert probe.messages == [
        build_expected_calls("", "call00000", "call00001"),
        {"role": "tool", "content": "mark1t1", "tool_call_id": "call00000"},
        {"role": "tool", "content": "mark2t1", "tool_call_id": "call00001"},
        build_expected_calls("mark3x1", "call00006"),
        {"role": "tool", "content": "mark4t1", "tool_call_id": "call00006"},
        {"role": "tool", "content": "mark5o1", "tool_call_id": "call99999"},
    ]
    assert probe.tools == TOOLS


@pytest.mark.parametrize(
    ("role_sequence", "expected"),
    [("UAU", True), ("UCT", True), ("AU", False), ("UA", False), ("USU", False)],
)
def test_probe_is_combinable_only_between_client_turns(role_sequence, expected):
    assert build_probe(role_sequence).is_combinable is expected


def test_combine_probes_keeps_markers_and_call_ids_distinct():
    probe, prefixes = combine_probes(build_probes("UCT", "UCT"))
    assert prefixes == ["mark10", "mark11"]
    expected_markers = "mark100u1 mark102t1 mark109a1 mark110u1 mark112t1"
    assert find_markers(probe.messages) == expected_markers.split()
    call_ids = [
        each["tool_call_id"] for each in probe.messages if "tool_call_id" in each
    ]
    assert (call_ids, probe.tools) == (["call10002", "call11002"], TOOLS)


def test_describe_roles_spells_out_each_code():
    assert describe_roles("SUCT") == "system / user / call / tool"
