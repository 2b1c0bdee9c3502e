"""Templates are found in files, directories, GGUF files and on Hugging Face."""

import json
import struct
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from huggingface_hub import constants

from devrole_middleware import ConfigError, Policy
from devrole_middleware.fitting.templates.sources import Sources, load_templates

from ...support.processes import QWEN

TEMPLATE = "{% for m in messages %}\n<|{{ m.role }}|>{{ m.content }}{% endfor %}"
EXPECTED = Sources(TEMPLATE)
COMMIT = "0" * 40


def encode_config(chat_template, encoding="utf-8"):
    return json.dumps({"bos_token": {}, "chat_template": chat_template}).encode(
        encoding
    )


def encode_gguf(template):
    def encode_string(text):
        return struct.pack("<Q", len(text.encode())) + text.encode()

    values = {
        "general.alignment": struct.pack("<II", 4, 32),
        "tokenizer.ggml.tokens": struct.pack("<IIQ", 9, 8, 2) + encode_string("é") * 2,
        "tokenizer.ggml.scores": struct.pack("<IIQff", 9, 6, 2, 0, 0),
        "tokenizer.chat_templates": struct.pack("<IIQ", 9, 8, 1) + encode_string("rag"),
    }
    if template:
        values["tokenizer.chat_template"] = struct.pack("<I", 8) + encode_string(
            template
        )
    entries = b"".join(encode_string(key) + value for key, value in values.items())
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(values)) + entries


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("chat_template.json", encode_config(TEMPLATE)),
        ("tokenizer_config.json", encode_config(TEMPLATE, "utf-8-sig")),
        (
            "tokenizer_config.json",
            encode_config(
                [
                    {"name": "rag", "template": "x"},
                    {"name": "default", "template": TEMPLATE},
                ]
            ),
        ),
    ],
    ids=["jinja", "processor", "tokenizer", "named"],
)
def test_template_is_found_in_file_or_directory(tmp_path, name, content):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / name).write_bytes(content)
    for source in (tmp_path / name, str(tmp_path), tmp_path / "tokenizer_config.json"):
        assert load_templates(source) == EXPECTED


def test_tool_use_template_is_fitted_too(tmp_path):
    templates = {"default": TEMPLATE, "tool_use": QWEN.read_text()}
    (tmp_path / "tokenizer_config.json").write_bytes(encode_config(templates))
    assert Policy.from_template(tmp_path).placement == "hoist"


def test_gguf_file_is_found_under_any_name_and_in_directory(tmp_path):
    (tmp_path / "a-mmproj.gguf").write_bytes(encode_gguf(""))
    for name in ("sha256-0a1b", "model.gguf"):
        (tmp_path / name).write_bytes(encode_gguf(TEMPLATE))
        assert load_templates(tmp_path / name) == EXPECTED
    assert load_templates(tmp_path) == EXPECTED


def test_truncated_gguf_file_is_rejected(tmp_path):
    (tmp_path / "model.gguf").write_bytes(encode_gguf(TEMPLATE)[:-1])
    with pytest.raises(ConfigError, match="corrupt or truncated"):
        load_templates(tmp_path / "model.gguf")


def test_model_without_template_gets_default_policy_and_warning(tmp_path, caplog):
    (tmp_path / "tekken.json").write_text("{}")
    assert Policy.from_template(tmp_path, "inline") == Policy("inline")
    assert "has no Jinja chat template" in caplog.text


@pytest.mark.parametrize(
    "source", ["~nouser/x", "missing.jinja", "models/missing.gguf"]
)
def test_missing_path_is_not_taken_for_hub_id(source):
    with pytest.raises(ConfigError, match="is not a file"):
        load_templates(source)


@pytest.fixture
def cached_snapshot(tmp_path, monkeypatch):
    """Return the empty snapshot directory of acme/model in an offline cache."""
    repo = tmp_path / "models--acme--model"
    (repo / "snapshots" / COMMIT).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repo / "snapshots" / COMMIT


@pytest.mark.parametrize(
    "source",
    [
        "acme/model",
        f"acme/model@{COMMIT}",
        "hf.co/acme/model",
        "https://huggingface.co/acme/model/",
        "https://huggingface.co/acme/model/tree/main",
    ],
)
def test_hub_id_is_found_in_cache(cached_snapshot, source):
    (cached_snapshot / "chat_template.jinja").write_text(TEMPLATE)
    assert load_templates(source) == EXPECTED


@pytest.mark.parametrize("source", ["acme/model:Q4_K_M", "hf.co/acme/model:q4_k_m"])
@pytest.mark.parametrize("name", ["m-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00002.gguf"])
def test_quantization_tag_selects_cached_gguf_file(cached_snapshot, source, name):
    (cached_snapshot / "a-Q8_0.gguf").write_bytes(encode_gguf("{{ 1 }}"))
    (cached_snapshot / name).write_bytes(encode_gguf(TEMPLATE))
    assert load_templates(source) == EXPECTED


@pytest.mark.parametrize("source", ["acme/other", "acme/model@v2", "acme/model:Q2_K"])
def test_uncached_hub_id_fails_offline(cached_snapshot, source):
    with pytest.raises(ConfigError, match="cannot be reached"):
        load_templates(source)


def test_older_cached_file_is_used_only_if_newer_is_known_absent(cached_snapshot):
    (cached_snapshot / "tokenizer_config.json").write_bytes(encode_config(TEMPLATE))
    with pytest.raises(ConfigError, match=r"whether there is a chat_template\.jinja"):
        load_templates("acme/model")
    absent_directory = cached_snapshot.parents[1] / ".no_exist" / COMMIT
    absent_directory.mkdir(parents=True)
    for name in ("chat_template.jinja", "chat_template.json"):
        (absent_directory / name).touch()
    assert load_templates("acme/model") == EXPECTED


class MirrorHandler(SimpleHTTPRequestHandler):
    """Serves files as a mirror does: its 404 has none of Hugging Face's headers."""

    def end_headers(self):
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", '"1"')
        super().end_headers()


@pytest.fixture
def write_mirror_file(tmp_path, monkeypatch):
    """Run a Hugging Face mirror, and yield a function that adds a file to it."""

    def write_file(name, content):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)

    handler = partial(MirrorHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as mirror:
        Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{mirror.server_port}"
        file_url = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        # A timeout of over 24 days, from the environment, overflows epoll.
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        yield write_file
        mirror.shutdown()


def test_bare_404_of_mirror_means_missing_file(write_mirror_file):
    name = "acme/model/resolve/main/tokenizer_config.json"
    write_mirror_file(name, encode_config(TEMPLATE))
    assert load_templates("acme/model") == EXPECTED
    with pytest.raises(ConfigError, match="has no tokenizer config"):
        load_templates("acme/modle")


@pytest.mark.parametrize("source", ["acme/m-GGUF", "hf.co/acme/m-GGUF:UD-Q4_K_XL"])
def test_gguf_repository_uses_hub_metadata(write_mirror_file, source):
    metadata = {"id": "acme/m-GGUF", "gguf": {"chat_template": TEMPLATE}}
    write_mirror_file("api/models/acme/m-GGUF", json.dumps(metadata).encode())
    assert load_templates(source) == EXPECTED
