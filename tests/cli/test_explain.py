import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import click
import pytest
from click.testing import CliRunner

from devrole_middleware.cli import devrole
from devrole_middleware.fitting.backend import HTTPRequest

from ..support.conversations import (
    APIS,
    build_request,
    encode_json,
    find_markers,
    get_items_field,
    rewrite_json,
)
from ..support.fake_inference_server import FakeInferenceServer
from ..support.processes import QWEN, TEMPLATES, run_cli

QWEN_VL = TEMPLATES / "qwen3_vl.jinja"  # drops late system messages
FIELDS_BY_API = {"ollama": {"options": {}}}  # so that the API is detected


def run_explain(request, *flags, env=None):
    data = request if isinstance(request, bytes) else encode_json(request)
    process = run_cli("explain", *flags, stdin=data, env=env)
    assert process.returncode == 0, process.stderr
    return process.stdout


def build_agent_request(api, role_sequence):
    """Build a request whose texts have 50 lines of 200 characters each."""
    text = json.dumps(build_request(role_sequence, api, **FIELDS_BY_API.get(api, {})))
    lines = "".join(f"\\n{index} {'word ' * 40}" for index in range(50))
    return json.loads(text.replace('>"', f'>{lines}"'))


@pytest.fixture
def upstream():
    """Serve a fake llama.cpp that requires the key `secret`, at `upstream.url`."""
    fake_server = FakeInferenceServer("llama.cpp", {None: "qwen3_8"}, "Bearer secret")

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = HTTPRequest(self.command, self.path, body, self.headers.items())
            response = fake_server.send(request)
            self.send_response_only(response.status)
            self.send_header("server", response.server)
            self.end_headers()
            self.wfile.write(response.body)

        do_GET = do_POST = handle_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        fake_server.url = f"http://127.0.0.1:{server.server_port}"
        yield fake_server
        server.shutdown()


def test_default_output_is_diff_of_items():
    assert run_explain(build_request("UDUS"), "--note", "[{text}]") == (
        """\
API: chat, policy: hoist
Policy source: the default

Conversation
+    0  system           <D1>
     0  user             <U0>
-    1  developer        <D1>
-    2  user             <U2>
-    3  system           <S3>
+    2  user             <U2> [<S3>]

Changes
     1  hoisted into the system prompt
     3  noted at the end of turn 2
"""
    )


def test_full_output_lists_every_item():
    output = run_explain(build_request("D" + "UA" * 30), "--full")
    before, after = output.split("\nAfter\n")
    assert len(find_markers(before)) == len(find_markers(after)) == 61


@pytest.mark.parametrize("api", APIS)
def test_tool_calls_and_results_are_shown_by_name(api):
    output = run_explain(build_request("UCTO", api), "--api", api, "--full")
    assert '1  assistant        call lookup({"key": "k"})' in output
    assert "result of lookup: <T2>" in output
    assert "result of an unknown call: <O3>" in output


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("role_sequence", ["DDUU", "SU" + "CTS" * 40])
def test_default_output_is_short_for_agent_request(api, role_sequence):
    request = build_agent_request(api, role_sequence)
    flags = ["--api", api, "--template", QWEN]
    lines = run_explain(request, *flags, env={"COLUMNS": "100"}).splitlines()
    assert len(lines) < 75
    assert max(len(line) for line in lines if line[:1] in "+- ") <= 100
    assert len(run_explain(request, *flags, "--full").splitlines()) > 200


def test_prompt_diff_shows_only_changed_region():
    request = build_request("SUAUAUAUS")
    output = run_explain(request, "--template", QWEN_VL, "--note", "[{text}]")
    assert output.split("\nPrompt\n")[1] == (
        """\
As sent, it lacks the system text: <S8>
  <|im_start|>system
  <S0><|im_end|>
  ... 11 unchanged lines
  <A6><|im_end|>
  <|im_start|>user
- <U7><|im_end|>
+ <U7>
+
+ [<S8>]<|im_end|>
  <|im_start|>assistant

"""
    )


def test_prompt_diff_shows_difference_inside_long_line():
    request = build_request("US")
    request["messages"][0]["content"] = "a" * 300 + "END"
    output = run_explain(request, "--template", QWEN_VL)
    assert f"- ...{'a' * 22}END<|im_end|>\n" in output.split("\nPrompt\n")[1]


def test_rejected_prompt_is_compared_with_request_without_instructions():
    output = run_explain(build_request("UADU"), "--template", QWEN)
    lines = output.split("\nPrompt\n")[1].splitlines()
    assert lines[0].startswith("As sent, it is rejected: ")
    assert find_markers([line for line in lines if line.startswith("+")]) == ["D2"]


@pytest.mark.parametrize(("no_color", "is_colored"), [("", True), ("1", False)])
def test_diff_is_colored_on_terminal_unless_no_color_is_set(no_color, is_colored):
    result = CliRunner(env={"NO_COLOR": no_color}).invoke(
        devrole, ["explain"], input=encode_json(build_request("DU")), color=True
    )
    for line, color in (
        ("-    0  developer        <D0>", "red"),
        ("+    0  system           <D0>", "green"),
    ):
        assert line in result.output
        assert (click.style(line, fg=color) in result.output) == is_colored


def test_template_is_fitted_whatever_the_case_of_the_placement():
    flags = ["--policy", "Inline", "--template", TEMPLATES / "gemma.jinja", "--full"]
    output = run_explain(build_request("SU"), *flags)
    assert find_markers(output.split("Prompt after")[1]) == ["S0", "U1"]


def test_full_output_names_dropped_text():
    output = run_explain(build_request("SUS"), "--template", QWEN_VL, "--full")
    before, after = output.split("Prompt after")
    assert before.count("lacks") == 1
    assert "This prompt lacks the system text: <S2>" in before
    assert "lacks" not in after


def test_search_for_dropped_texts_stops_after_100():
    request = build_request("SU" + "ASU" * 150)
    output = run_explain(request, "--template", QWEN_VL, "--full")
    assert output.count("This prompt lacks the system text") == 100
    assert output.count("This prompt lacks over 100 texts") == 1


def test_text_far_from_its_predecessor_is_not_reported_as_dropped(tmp_path):
    template = tmp_path / "padded.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.content }}{{ '.' * 9000 }}{% endfor %}"
    )
    flags = ["--template", template, "--full"]
    output = run_explain(build_request("SUAU"), *flags)
    assert find_markers(output.split("Prompt")[1])[:4] == ["S0", "U1", "A2", "U3"]
    assert "lacks" not in output


@pytest.mark.parametrize("api", APIS)
def test_full_output_shows_rejection_and_whole_prompt(api):
    request = build_request("SUCTSAD", api, **FIELDS_BY_API.get(api, {}))
    output = run_explain(request, "--template", QWEN, "--full")
    before, after = output.split("Prompt as sent")[1].split("Prompt after")
    assert f"API: {api}" in output
    assert "System message must be at the beginning." in before
    assert find_markers(after) == ["S0", "U1", "T3", "S4", "A5", "D6"]
    assert "<function=lookup>" in after


def test_each_conversation_of_batch_gets_prompt():
    rows = [build_request(sequence)["messages"] for sequence in ("DU", "UAUS")]
    output = run_explain({"messages": rows}, "--template", QWEN)
    assert output.count("\nPrompt\n") == 2


@pytest.mark.parametrize("flags", [(), ("--template", QWEN)], ids=["probed", "final"])
def test_upstream_prompt_is_shown(upstream, flags):
    flags = ["--upstream", upstream.url, "--note", "[{text}]", *flags]
    output = run_explain(
        build_request("UAS"), *flags, env={"DEVROLE_API_KEY": "secret"}
    )
    section = output.split("The server's prompt\n")[1]
    assert section.startswith("As sent, it is rejected: System message must be at")
    assert "\n+ [<S2>]<|im_end|>\n" in section
    assert "Rewritten, it" not in section


def test_upstream_without_prompt_is_reported(upstream):
    output = run_explain(build_request("USU"), "--upstream", upstream.url)
    assert "401" in output.splitlines()[1]
    assert "prompt is unknown" in output


def test_repairs_are_named():
    output = run_explain(build_request("AU"), "--repair", "user-first")
    assert "policy: hoist, user-first" in output
    assert "repaired: user-first" in output


def test_model_name_selects_policy():
    output = run_explain(build_request("UU", model="mistral-nemo:12b"))
    assert "Policy source: the name matches" in output
    assert "user turns merged into the previous turn: 1" in output


def test_dry_run_setting_is_ignored():
    output = run_explain(build_request("DU"), "--json", env={"DEVROLE_DRY_RUN": "1"})
    assert json.loads(output) == rewrite_json(build_request("DU"))


@pytest.mark.parametrize(
    ("item", "description"),
    [
        ({"role": "developer", "content": {"text": "a"}}, "its content is neither"),
        ({"role": 7}, "its role is not a string"),
        (7, "it is not an object"),
    ],
)
def test_malformed_item_is_named(item, description):
    output = run_explain({"messages": [{"role": "user", "content": "u"}, item]})
    assert f"1  {description}" in output
    assert "Nothing changes" not in output


def test_unchanged_request_is_reported():
    output = run_explain(build_request("SU"), "--template", QWEN)
    assert "Nothing changes" in output
    assert "The prompt is unchanged" in output


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_output_does_not_depend_on_file_encoding(tmp_path, api, encoding):
    request = build_request("UCTDU", api, user="é😀", **FIELDS_BY_API.get(api, {}))
    path = tmp_path / "request.json"
    text = json.dumps(request, indent=4, ensure_ascii=False) + "\n"
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert json.loads(run_explain(b"", path, "--json")) == rewrite_json(request, api)


@pytest.mark.parametrize("api", APIS)
def test_version_1_recording_is_read_as_api_in_its_name(tmp_path, api):
    request = build_request("UDU", api, api_key="(removed)", user="\ud83d")
    path = tmp_path / f"20261201-120000-400-abcdefgh.{api}.json"
    path.write_text(json.dumps(request, indent=1), encoding="ascii")
    assert run_explain(b"", path).startswith(f"API: {api},")
    new_request = json.loads(run_explain(b"", path, "--json"))
    items_field = get_items_field(api)
    assert new_request[items_field] == rewrite_json(request, api)[items_field]


@pytest.mark.parametrize(
    "flags", [(), ("--json",), ("--template", QWEN), ("--template", QWEN, "--full")]
)
@pytest.mark.parametrize("target", ["<D1>", "lookup"])
def test_control_characters_are_escaped(flags, target):
    text = json.dumps(build_request("UDCT")).replace(target, "\\u001b]0;x\x9b\u202e")
    output = run_explain(text.encode(), *flags)
    assert "\\u001b]0;x\\u009b\\u202e" in output
    assert set(output).isdisjoint("\x1b\x9b\u202e")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{'messages': []}", "is not a JSON object"),
        (b"", "is not a JSON object"),
        (b"[]", "is not a JSON object"),
        (b'{"messages": [], "a": NaN}', "is not a JSON object"),
        ('{"user": "é"}'.encode("cp1252"), "is not UTF-8"),
        (b'{"messages": [1]}', "no item of 'messages' has a role"),
        (b'{"messages": "hi"}', "no conversation found"),
        (b'{"chosen": [{"role": "user"}]}', "use `devrole rewrite`"),
        (b'{"a":' + b"[" * 400_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_gets_error_message(data, message):
    process = run_cli("explain", stdin=data)
    assert process.returncode == 2
    assert message in process.stderr


def test_integer_over_digit_limit_is_reported():
    process = run_cli("explain", stdin=b'{"messages":[],"seed":%b}' % (b"9" * 5_000))
    assert process.returncode == 2
    assert "the input is not a valid request" in process.stderr
