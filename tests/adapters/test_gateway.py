"""What gateway authors use: the report, per-request policies, dry runs and probes."""

import copy
import dataclasses
import gzip
import json
import logging
import pickle

import httpx
import msgspec
import orjson
import pytest
from aiohttp import web
from fastapi.encoders import jsonable_encoder
from starlette.responses import PlainTextResponse

from devrole_middleware import ConfigError, DevRoleMiddleware, Policy, Report, rewrite

from ..support.adapters import ADAPTERS, send_asgi_request, send_wsgi_request
from ..support.conversations import build_request, encode_json
from ..support.opaque_backend import run_opaque_backend
from ..support.processes import TEMPLATES, find_free_port
from ..support.proxy import run_upstream
from ..support.render_backend import RenderBackend

BODY = encode_json(build_request("UDU"))
CHUNKED = {"content-length": None, "transfer-encoding": "chunked"}

each_adapter = pytest.mark.parametrize("send_request", ADAPTERS)


@each_adapter
@pytest.mark.parametrize("padding_bytes", [0, 2 << 20])
def test_app_gets_same_report_as_hook(send_request, padding_bytes):
    reports = []
    body = encode_json(build_request("UDU", user="x" * padding_bytes))
    report = send_request(body, on_rewrite=reports.append).report
    assert isinstance(report, Report)
    assert report.hoisted == 1
    assert [report] == reports


@each_adapter
@pytest.mark.parametrize("body", [encode_json(build_request("SU")), b"{"])
def test_report_is_none_for_unchanged_request(send_request, body):
    assert send_request(body).report is None


@pytest.mark.parametrize(
    "convert",
    [
        repr,
        hash,
        dataclasses.asdict,
        lambda report: json.dumps(dataclasses.asdict(report)),
        jsonable_encoder,
        msgspec.json.encode,
        lambda report: orjson.dumps(report, default=list),
        copy.deepcopy,
        lambda report: copy.replace(report, model="other"),
        lambda report: pickle.loads(pickle.dumps(report)),
    ],
)
def test_lazy_report_converts_like_report(convert):
    reports = []
    report = send_asgi_request(BODY, on_rewrite=reports.append).report
    assert convert(report) == convert(reports[0])


@pytest.mark.parametrize("name", ["hoisted", "_source", "other"])
def test_lazy_report_is_frozen(name):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(send_asgi_request(BODY).report, name, 0)


@each_adapter
@pytest.mark.parametrize("policy", ["inline", "off", Policy(system_role=False)])
def test_request_policy_overrides_options(send_request, policy):
    result = send_request(BODY, request_policy=policy, models={"m": Policy("rename")})
    assert result.body == rewrite(BODY, policy=policy)


@each_adapter
def test_client_cannot_set_request_policy(send_request):
    names = ("devrole_policy", "devrole.policy", "devrole-policy")
    fields = dict.fromkeys(names, "off") | {"state": {"devrole_policy": "off"}}
    body = encode_json(build_request("UDU", **fields))
    assert send_request(body, headers=dict.fromkeys(names, "off")).body == rewrite(body)


@each_adapter
def test_dry_run_reports_and_logs_but_forwards_original(send_request, caplog):
    reports = []
    body = gzip.compress(encode_json(build_request("UDU", model="a\nb")))
    headers = {"content-encoding": "gzip", "content-length": str(len(body))}
    result = send_request(
        body, headers=headers, dry_run=True, on_rewrite=reports.append
    )
    assert (result.body, result.headers) == (body, headers)
    assert [result.report] == reports
    assert caplog.messages == [
        "Dry run: would rewrite a chat request for 'a\\nb' under hoist: "
        "folded=0 hoisted=1 noted=0 renamed=0 merged=0 repaired=none"
    ]


@each_adapter
@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (BODY, {"max_body_size": 20}),
        (BODY, {"max_body_size": 20, "headers": CHUNKED, "step": 7}),
        (BODY, {"max_body_size": 20, "headers": CHUNKED}),
        (BODY, {"headers": {"content-encoding": "unknown"}}),
        (b'{"messages":%b}' % (b"[" * 50_000 + b"]" * 50_000), {}),
    ],
    ids=["declared size", "chunked size", "one chunk", "encoding", "nesting"],
)
def test_dry_run_rejects_nothing(send_request, body, arguments):
    result = send_request(body, dry_run=True, **arguments)
    assert (result.status, result.body, result.report) == (200, body, None)


def test_dry_run_forwards_truncated_wsgi_body():
    result = send_wsgi_request(BODY, headers={"content-length": "999"}, dry_run=True)
    assert (result.status, result.body) == (200, BODY)


@each_adapter
def test_template_option_fits_policy(send_request):
    template = TEMPLATES / "gemma.jinja"
    result = send_request(BODY, template=template, policy="inline")
    assert result.body == rewrite(BODY, policy=Policy.from_template(template, "inline"))


@each_adapter
@pytest.mark.parametrize(("fit", "message_count"), [(True, 2), (False, 3)])
def test_model_name_selects_policy_without_upstream(send_request, fit, message_count):
    body = encode_json(build_request("SUU", model="google/gemma-3-27b-it"))
    assert len(send_request(body, fit=fit).json["messages"]) == message_count


@each_adapter
def test_upstream_is_probed_with_operator_key_only(send_request):
    backend = RenderBackend("gemma3")
    with run_opaque_backend(backend) as url:
        result = send_request(
            BODY,
            headers={"authorization": "Bearer client-key", "x-tenant": "client-id"},
            upstream=f"{url}/v1/",
            upstream_api_key="operator-key",
        )
    assert backend.render_markers(result.json) == ["D1", "U0", "U2"]
    assert backend.get_probe_header_values("authorization") == {"Bearer operator-key"}
    assert "client-" not in repr(backend.probes)


@each_adapter
def test_upstream_globs_select_backend_and_key(send_request):
    gemma = RenderBackend("gemma3")
    qwen = RenderBackend("qwen3_8")
    with run_opaque_backend(gemma) as gemma_url, run_opaque_backend(qwen) as qwen_url:
        options = {
            "upstream": {"a*": gemma_url, "b*": qwen_url},
            "upstream_api_key": {"a*": "gemma-key"},
        }
        results = [
            send_request(encode_json(build_request("SUU", model=model)), **options)
            for model in ("a1", "b1", "c1")
        ]
    assert [len(result.json["messages"]) for result in results] == [2, 3, 3]
    assert gemma.get_probe_header_values("authorization") == {"Bearer gemma-key"}
    assert qwen.get_probe_header_values("authorization") == {None}


def test_upstream_userinfo_and_query_go_with_probes():
    backend = RenderBackend("gemma3")
    with run_opaque_backend(backend) as url:
        send_wsgi_request(BODY, upstream=url.replace("http://", " a:b%40@") + "?k=1")
    assert backend.get_probe_header_values("authorization") == {"Basic YTpiQA=="}
    assert {url.partition("?")[2] for url, _ in backend.probes} == {"k=1"}


@each_adapter
def test_fit_false_sends_no_probe(send_request):
    backend = RenderBackend("gemma3")
    with run_opaque_backend(backend) as url:
        assert send_request(BODY, upstream=url, fit=False).body == rewrite(BODY)
    assert backend.probes == []


@each_adapter
def test_unreachable_upstream_gives_default_policy(send_request):
    upstream = f"127.0.0.1:{find_free_port()}"
    assert send_request(BODY, upstream=upstream).body == rewrite(BODY)


@each_adapter
def test_report_has_policy_and_source(send_request):
    gemma_body = encode_json(build_request("UDU", model="gemma-3-27b"))
    with run_opaque_backend(RenderBackend("gemma3")) as url:
        probed_report = send_request(BODY, upstream=url).report
    reports = [
        send_request(BODY).report,
        send_request(BODY, policy=Policy("inline", alternate=True)).report,
        send_request(gemma_body).report,
        probed_report,
    ]
    sources = [report.policy_source for report in reports]
    assert sources == ["default", "operator", "model_name", "render_endpoint"]
    assert [report.policy for report in reports[:2]] == ["hoist", "inline, alternate"]
    assert "alternate" in probed_report.policy


@each_adapter
def test_upstream_entry_has_backend_model_name(send_request):
    backend = RenderBackend("gemma3")
    with run_opaque_backend(backend) as url:
        result = send_request(BODY, upstream={"m": {"url": url, "model": "served"}})
    assert (result.json["model"], result.report.model) == ("m", "m")
    assert result.report.policy_source == "render_endpoint"
    assert backend.rendered_models == {"served"}


def test_backend_model_name_is_used_for_guess_but_not_for_models_option():
    upstream = {"m": {"url": f"127.0.0.1:{find_free_port()}", "model": "gemma-3-27b"}}
    report = send_wsgi_request(BODY, upstream=upstream).report
    assert report.policy_source == "model_name"
    models = {"gemma*": Policy("hoist"), "m": Policy("inline")}
    assert send_wsgi_request(BODY, upstream=upstream, models=models).report.noted == 1


@pytest.mark.parametrize(
    "entry", [{"model": "a"}, {"url": "a", "name": "b"}, {"url": "a", "model": 1}, None]
)
def test_invalid_upstream_entry_is_rejected(entry):
    with pytest.raises(ConfigError, match="a table of url and model"):
        send_wsgi_request(BODY, upstream={"m": entry})


@pytest.mark.parametrize(("status", "cause"), [(401, "401"), (404, "endpoint")])
async def test_failed_probe_warns_once_for_each_cause(caplog, status, cause):
    async def send_status(request):
        return web.Response(status=status)

    async with run_upstream(send_status) as upstream:
        app = DevRoleMiddleware(PlainTextResponse("ok"), upstream=upstream.url)
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport) as client:
            for model in ("a", "a", "b"):
                body = build_request("UDU", model=model)
                await client.post("http://gateway/v1/chat/completions", json=body)

    [record] = [record for record in caplog.records if record.levelno > logging.INFO]
    assert record.levelname == "WARNING"
    assert record.message.startswith("Probing 'a' on chat failed: ")
    assert cause in record.message
