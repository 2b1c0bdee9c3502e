"""Runs the CLI, and real servers on loopback ports."""

import ast
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from shlex import split
from tempfile import NamedTemporaryFile, TemporaryDirectory

import httpx
import psutil
from click.testing import CliRunner

ROOT = Path(__file__).parents[2]
PARTS = ROOT / ".parts"
TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
QWEN = TEMPLATES / "qwen3_8.jinja"
AUTH_HEADERS = {"authorization": "Bearer dummy"}
LITELLM_KEY = f"sk-{os.urandom(32).hex()}"  # LiteLLM does not start without a key.
CLI_COMMAND = (sys.executable, "-m", "devrole_middleware")

_APP_SERVER_COMMANDS = {
    "uvicorn": "uvicorn --port {port} --log-level warning",
    "gunicorn": (
        "gunicorn --bind 127.0.0.1:{port} --threads 16 --graceful-timeout 1"
        " --no-control-socket"
    ),
    "granian": "granian --port {port} --interface asginl",
    "granian-wsgi": "granian --port {port} --interface wsgi --blocking-threads 4",
}
# llama-server answers 500 when the output does not match the template's syntax, so
# with random sampling the status of a request would be random too.
_LLAMA_FLAGS = split("--port {port} --offline --temp 0 --seed 1")
_LLAMA_ENV = {"LLAMA_SERVER_SLOTS_DEBUG": "1"}  # Adds the prompt to GET /slots.
_VLLM_ENV = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TIKTOKEN_ENCODINGS_BASE": str(PARTS / "harmony"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
# LiteLLM downloads these files at start-up unless it is told to use its own copies.
LITELLM_ENV = {
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}


@dataclass
class Server:
    """A server process, whose stdout and stderr go to `log_path`."""

    port: int
    process: psutil.Popen
    log_path: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def get_process_tree(self):
        """Return the server process and all of its descendants."""
        return [self.process, *self.process.children(recursive=True)]

    def kill_process_tree(self):
        """Send SIGKILL to the process tree, and reap the server process."""
        with suppress(psutil.NoSuchProcess):
            for process in self.get_process_tree():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, *, timeout_seconds=60):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.03)
    return result


def run_cli(*arguments, stdin=b"", env=None):
    """Run `devrole` with `arguments` in this process, and return a CompletedProcess.

    An uncaught exception propagates. Use `run_cli_process` to test signals, file
    descriptors, or variables that a library reads when it is imported.
    """
    # A test that starts no CLI should not pay for importing it.
    from devrole_middleware.cli import devrole

    arguments = [str(argument) for argument in arguments]
    handlers = {
        number: signal.getsignal(number)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    }
    try:
        result = CliRunner(catch_exceptions=False).invoke(
            devrole, arguments, input=stdin, env=env, prog_name="devrole"
        )
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return subprocess.CompletedProcess(
        arguments,
        result.exit_code,
        result.stdout_bytes.decode(),
        result.stderr_bytes.decode(),
    )


def run_cli_process(*arguments, stdin=b"", env=None):
    """Run `devrole` with `arguments` in a subprocess, and return a CompletedProcess."""
    result = subprocess.run(
        [*CLI_COMMAND, *map(str, arguments)],
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        timeout=600,
    )
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    return result


@contextmanager
def run_process(command, port=None, env=None, *, health_path=None, timeout_seconds=120):
    """Start `command`, yield a Server once it is ready, and kill it on exit.

    Args:
        command: The arguments. `{port}` is replaced with the port number.
        port: The port that the server listens on. The default is a free port.
        env: Variables to add to this process's environment.
        health_path: A path that returns 200 once the server is ready. Without it,
            the server is ready when it accepts a connection.
        timeout_seconds: The limit on start-up time.
    """
    port = port or find_free_port()
    command = [str(argument).replace("{port}", str(port)) for argument in command]
    with NamedTemporaryFile(suffix=".log") as log_file:
        process = psutil.Popen(
            command,
            cwd=ROOT,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
        )
        server = Server(port, process, Path(log_file.name))
        try:
            wait_until(
                lambda: _is_ready(server, health_path), timeout_seconds=timeout_seconds
            )
            yield server
        finally:
            server.kill_process_tree()


def _is_ready(server, health_path):
    assert server.process.poll() is None, server.log
    try:
        socket.create_connection(("127.0.0.1", server.port)).close()
        if health_path is None:
            return True
        # verify=False skips loading the CA bundle, which plain HTTP does not use.
        return httpx.get(server.url + health_path, verify=False).status_code == 200
    except OSError, httpx.TransportError:
        return False


def run_app_server(server_name, app, *flags, **options):
    """Serve the import path `app`. `options` are passed to `run_process`."""
    command = [sys.executable, "-m", *split(_APP_SERVER_COMMANDS[server_name])]
    return run_process([*command, *flags, app], **options)


def run_proxy(upstream, *flags, **options):
    """Run `devrole serve` for `upstream`. `options` are passed to `run_process`."""
    command = [*CLI_COMMAND, "serve", "--upstream", upstream, "--port", "{port}"]
    return run_process([*command, *flags], health_path="/_devrole/health", **options)


def run_llama_server(template=QWEN, *flags, port=None, build="llama"):
    """Run llama-server on the small model, with the chat template file `template`.

    Args:
        build: `llama` for the current build, or `llama-old` for conda-forge's.
    """
    command = [
        PARTS / build / "bin/llama-server",
        *_LLAMA_FLAGS,
        *split("-np 1 --jinja --reasoning off"),
        *("-m", PARTS / "smol.gguf"),
        *("--chat-template-file", template),
        *flags,
    ]
    return run_process(command, port, _LLAMA_ENV, health_path="/health")


def get_last_prompt(llama_server, model=""):
    """Return the last prompt that `llama_server` evaluated for `model`, on any API."""
    response = httpx.get(
        f"{llama_server.url}/slots", params={"model": model}, headers=AUTH_HEADERS
    )
    return response.json()[0]["prompt"]


@contextmanager
def run_llama_router(*template_names):
    """Run llama-server in router mode, with one model named after each template.

    Requests need `AUTH_HEADERS`.
    """
    lines = ["[*]", "c = 1024", "np = 1", "jinja = true"]
    for name in template_names:
        lines += [
            f"[{name}]",
            f"model = {PARTS}/smol.gguf",
            f"chat-template-file = {TEMPLATES}/{name}.jinja",
        ]
    with TemporaryDirectory() as home:
        presets_path = Path(home, "presets.ini")
        presets_path.write_text("\n".join(lines) + "\n")
        flags = ["--api-key", "dummy", "--models-preset", presets_path]
        env = _LLAMA_ENV | {"HOME": home}
        command = [PARTS / "llama/bin/llama-server", *_LLAMA_FLAGS, *flags]
        with run_process(command, env=env, health_path="/health") as server:
            yield server


@contextmanager
def run_ollama(*renderers, modelfiles=None, model_file="smol.gguf"):
    """Run Ollama at the log level that includes each prompt.

    Args:
        renderers: Built-in renderers. Each gets a model of the same name.
        modelfiles: More models: each name with its Modelfile, less the FROM line.
        model_file: The GGUF file of every model, in the parts directory.
    """
    executable = PARTS / "ollama/bin/ollama"
    port = find_free_port()
    models = {name: f"RENDERER {name}\nPARSER {name}" for name in renderers}
    models |= modelfiles or {}
    with TemporaryDirectory() as home:
        env = {
            "HOME": home,
            "OLLAMA_DEBUG": "2",
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        command = [executable, "serve"]
        with run_process(command, port, env, health_path="/api/version") as server:
            for name, directives in models.items():
                modelfile = f"FROM {PARTS / model_file}\n{directives}\n"
                Path(home, "Modelfile").write_text(modelfile)
                subprocess.run(
                    [executable, "create", name],
                    cwd=home,
                    env=env,
                    check=True,
                    capture_output=True,
                )
            yield server


def read_modelfile(name):
    """Return a Modelfile of Ollama's library without its FROM line.

    Unsloth's package has copies, as string constants. It is parsed, never imported.
    """
    path = PARTS / "modelfiles/unsloth/ollama_template_mappers.py"
    [modelfile] = [
        statement.value.value
        for statement in ast.parse(path.read_text()).body
        if isinstance(statement, ast.Assign)
        and ast.unparse(statement.targets[0]) == name
    ]
    return modelfile.replace("FROM {__FILE_LOCATION__}", "")


def run_vllm(model_directory, *flags, env=None):
    """Run vLLM's render server, which needs no weights. The model is named `m`.

    Args:
        model_directory: `smol`, `harmony` or `mistral`, in the parts directory.
    """
    command = [
        *(PARTS / "vllm/bin/vllm", "launch", "render", PARTS / model_directory),
        *split("--served-model-name m --host 127.0.0.1 --port {port}"),
        *flags,
    ]
    env = _VLLM_ENV | (env or {})
    return run_process(command, env=env, health_path="/health", timeout_seconds=600)


@contextmanager
def run_litellm_proxy(models, app=None, **config):
    """Run the LiteLLM proxy. Requests need `LITELLM_KEY`.

    Args:
        models: The `litellm_params` of each model name.
        app: An import path to serve with uvicorn instead of the `litellm` command.
        config: Other top-level keys of LiteLLM's config file.
    """
    config["model_list"] = [
        {"model_name": name, "litellm_params": parameters}
        for name, parameters in models.items()
    ]
    env = LITELLM_ENV | {"LITELLM_MASTER_KEY": LITELLM_KEY}
    with NamedTemporaryFile("w", suffix=".yaml") as config_file:
        json.dump(config, config_file)
        config_file.flush()
        if app:
            uvicorn_arguments = split(_APP_SERVER_COMMANDS["uvicorn"])
            command = [PARTS / "litellm/bin/python", "-m", *uvicorn_arguments, app]
            env["CONFIG_FILE_PATH"] = config_file.name
        else:
            command = [PARTS / "litellm/bin/litellm", "--config", config_file.name]
            command += split("--host 127.0.0.1 --port {port}")
        with run_process(
            command, env=env, health_path="/health/liveliness", timeout_seconds=600
        ) as server:
            yield server
