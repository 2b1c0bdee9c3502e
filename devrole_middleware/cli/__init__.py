"""The `devrole` command. It requires the `cli` extra."""

from typing import Any, override

import click

from ..errors import ConfigError
from .check import check
from .explain import explain
from .launch import launch
from .rewrite import rewrite
from .serve import serve
from .terminal import CommandError


class _CommandGroup(click.Group):
    """A group that reports a ConfigError as a message instead of a traceback."""

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise CommandError(str(error)) from None


@click.group(
    cls=_CommandGroup,
    commands=[launch, serve, check, explain, rewrite],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="devrole-middleware")
def devrole() -> None:
    """Make developer messages and agents' conversations work with any backend."""
