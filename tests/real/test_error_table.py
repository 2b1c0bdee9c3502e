"""Each row of the table of errors in docs/troubleshooting.md is true."""

import json
import re
from pathlib import Path
from shlex import split

import httpx
import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.fitting.probes import Rejection

from ..support.conversations import PATHS, build_request, find_markers
from ..support.histories import (
    build_calls,
    build_message,
    build_result,
    convert_history,
)
from ..support.processes import (
    QWEN,
    ROOT,
    get_last_prompt,
    run_proxy,
)
from ..support.templates import (
    TEMPLATE_PATHS,
    is_every_marker_rendered,
    list_supported_sequences,
    load_renderer,
    render_sequence,
    run_zero_model,
)

FLAGS_BY_ERROR = dict(
    re.findall(
        r"^\| `(.*)` \| `devrole serve --upstream \$URL ?(.*)` \|$",
        (ROOT / "docs/troubleshooting.md").read_text(),
        re.MULTILINE,
    )
)
CASE_LINES = Path(__file__).with_name("histories.jsonl").read_text().splitlines()
CASES = {case["id"]: case for case in map(json.loads, CASE_LINES)}


def build_case(template, api, body):
    return {"template": template, "path": PATHS[api], "body": body}


BLOCK_RESULT = build_result("x", [{"type": "text", "text": "<T0>"}])
UNTYPED_ITEMS = build_request("UAU")["messages"]
LLAMA_CASES = {
    "Cannot have 2 or more": build_case("qwen3", "chat", build_request("UAA")),
    "Cannot determine type": build_case("qwen3", "responses", {"input": UNTYPED_ITEMS}),
    "Static member": build_case(
        "glm5_1",
        "chat",
        convert_history(
            [build_message("user", "u"), build_calls("x"), BLOCK_RESULT], "chat"
        ),
    ),
    "Failed to parse tool": CASES["broken-arguments"],
    "Tool call IDs": CASES["call-id-form"],
    "This model only": CASES["parallel-calls"],
    "Assistant message must contain": CASES["no-content"],
    "type must be string": CASES["null-fields"],
    "unsupported content": CASES["thinking-part"],
    "item['content']": CASES["bare-reasoning-item"],
    "image input": CASES["image-for-text-model"],
}
EFFORT_ERROR = "Unexpected reasoning effort high."
TEMPLATE_ERRORS = [
    error
    for error in FLAGS_BY_ERROR
    if not error.startswith((*LLAMA_CASES, EFFORT_ERROR))
]


def parse_policy(error):
    flags = FLAGS_BY_ERROR[error]
    levels = split(flags)[1].split(",") if "--effort-levels" in flags else []
    return Policy(
        alternate="--alternate" in flags,
        system_role="--no-system-role" not in flags,
        repairs=re.findall(r"--repair ([\w-]+)", flags),
        effort_levels=levels,
    )


@pytest.fixture(scope="module")
def rejections():
    """List the template, role sequence and message of each rejection, as sent."""
    return [
        (path, role_sequence, result.message)
        for path in TEMPLATE_PATHS
        for role_sequence in list_supported_sequences(path)
        if isinstance(result := render_sequence(path, role_sequence, "off"), Rejection)
    ]


def test_table_has_every_row():
    assert len(FLAGS_BY_ERROR) == 24


@pytest.mark.parametrize("error", TEMPLATE_ERRORS)
def test_option_fixes_template_error(rejections, error):
    cases = [case[:2] for case in rejections if case[2].startswith(error)]
    assert cases
    for path, role_sequence in cases:
        assert is_every_marker_rendered(path, role_sequence, parse_policy(error)), (
            path.stem
        )
        if path.stem.startswith(("gemma3", "cohere")):
            assert is_every_marker_rendered(path, role_sequence, Policy(alternate=True))
    is_fixed_by_default = all(
        is_every_marker_rendered(*case, "hoist") for case in cases
    )
    assert is_fixed_by_default == (not FLAGS_BY_ERROR[error])


@pytest.mark.parametrize("prefix", LLAMA_CASES)
def test_command_fixes_llama_server_error(prefix):
    [error] = [each for each in FLAGS_BY_ERROR if each.startswith(prefix)]
    case = LLAMA_CASES[prefix]
    body = case["body"] | {"max_tokens": 1, "max_output_tokens": 1}
    build = "llama-old" if prefix == "Static member" else "llama"
    with (
        run_zero_model(case["template"], build=build) as llama,
        run_proxy(llama.url, *split(FLAGS_BY_ERROR[error])) as proxy,
    ):
        rejection, response = (
            httpx.post(server.url + case["path"], json=body, timeout=60, verify=False)
            for server in (llama, proxy)
        )
        prompt = get_last_prompt(llama)
    assert error in rejection.json()["error"]["message"]
    assert response.status_code == 200
    assert find_markers(prompt) == find_markers(body)


def test_option_fixes_effort_error():
    render_probe = load_renderer(QWEN).render_probe
    request = build_request("U", reasoning_effort="high")
    assert render_probe(request).message.startswith(EFFORT_ERROR)
    assert "<U0>" in render_probe(rewrite(request, "chat", parse_policy(EFFORT_ERROR)))
