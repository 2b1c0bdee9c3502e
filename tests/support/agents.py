"""Runs the real coding agents in a home directory of their own."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .processes import CLI_COMMAND, PARTS, ROOT
from .scripted_server import ShellCall

AGENT_NAMES = ("codex", "claude", "pi", "opencode")
CODEX_OFFLINE_ARGUMENTS = ("-c", "analytics.enabled=false", "--disable", "plugins")
_MODULES = PARTS / "clients/node_modules"
# The packages were installed without their scripts, so two of the links in .bin lead
# to placeholders.
_EXECUTABLE_GLOBS = {
    "codex": ".bin/codex",
    "claude": "@anthropic-ai/claude-code-*/claude",
    "pi": ".bin/pi",
    "opencode": "opencode-*/bin/opencode",
}
_OFFLINE_VARIABLES = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "PI_OFFLINE": "1",
    "npm_config_offline": "true",
}
_TASK_ARGUMENTS = {
    "codex": (
        *CODEX_OFFLINE_ARGUMENTS,
        *("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"),
    ),
    "claude": ("--allowedTools=Bash", "--permission-mode=manual", "--print"),
    "pi": ("--print",),
    "opencode": ("run",),
}
_RESUME_ARGUMENTS = {
    "codex": ("resume", "--last"),
    "claude": ("--continue",),
    "pi": ("--continue",),
    "opencode": ("--continue",),
}


def build_task_arguments(agent_name, task, *, should_resume=False):
    """Return the arguments that run `task` without a terminal or approvals."""
    resume_arguments = _RESUME_ARGUMENTS[agent_name] if should_resume else ()
    return [*_TASK_ARGUMENTS[agent_name], *resume_arguments, task]


def build_launch_command(agent_name, upstream_url, arguments=(), *, flags=()):
    """Return a `devrole launch` command. `flags` are the launcher's own."""
    command = [*CLI_COMMAND, "launch", agent_name, "--upstream", upstream_url]
    return [*command, *flags, "--", *arguments]


def build_echo_call(name):
    """Return a call whose output, `NAME-output`, does not occur in its arguments."""
    return ShellCall(f"echo {name}-OUTPUT | tr A-Z a-z")


def assert_in_order(prompt, *texts):
    """Assert that each of `texts` occurs in `prompt`, after the previous one."""
    index = 0
    for text in texts:
        index = prompt.find(text, index)
        assert index >= 0, f"{text!r} is missing or out of order in:\n{prompt[-4000:]}"
        index += len(text)


@dataclass
class UserAccount:
    """An empty home directory, a project directory, and the agents on PATH."""

    root: Path

    def __post_init__(self):
        self.home = self.root / "home"
        self.project = self.root / "project"
        for name in ("home", "project", "bin", "tmp"):
            (self.root / name).mkdir()
        for name, glob in _EXECUTABLE_GLOBS.items():
            (self.root / "bin" / name).symlink_to(min(_MODULES.glob(glob)))
        self.environment = _OFFLINE_VARIABLES | {
            "HOME": str(self.home),
            "PATH": f"{self.root / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "TMPDIR": str(self.root / "tmp"),
        }

    def write_files(self, files):
        """Write each text or JSON value of `files` to its path under `home`."""
        for name, content in files.items():
            path = self.home / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(
                content if isinstance(content, str) else json.dumps(content)
            )

    def start_process(self, command, **variables):
        return subprocess.Popen(
            command,
            cwd=self.project,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def launch_task(self, agent_name, upstream_url, task, *, should_resume=False):
        """Run `task` through `devrole launch`, and return a CompletedProcess."""
        arguments = build_task_arguments(agent_name, task, should_resume=should_resume)
        return self.run_command(
            build_launch_command(agent_name, upstream_url, arguments)
        )

    def run_command(self, command, *, should_fail=False, **variables):
        """Run `command` with `variables` in its environment, and check its status."""
        with self.start_process(command, **variables) as process:
            try:
                stdout, stderr = process.communicate(timeout=240)
            finally:
                process.terminate()
        assert (process.returncode != 0) == should_fail, stdout + stderr
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
