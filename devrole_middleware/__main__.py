"""The entry point of `devrole` and of `python -m devrole_middleware`."""

import sys

from .errors import require_extra


def main() -> None:
    try:
        with require_extra("cli"):
            from .cli import devrole
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    devrole(prog_name="devrole")


if __name__ == "__main__":
    main()
