"""Reads options from arguments, environment variables and a TOML file."""

from .sources import load_config
from .values import (
    parse_byte_size,
    parse_model_assignments,
    parse_names,
    parse_path_assignments,
    parse_placement,
    parse_repairs,
)

__all__ = [
    "load_config",
    "parse_byte_size",
    "parse_model_assignments",
    "parse_names",
    "parse_path_assignments",
    "parse_placement",
    "parse_repairs",
]
