"""Loads a chat template from text, a file, a model directory or Hugging Face."""

from collections.abc import Callable
from os import PathLike
from os.path import expanduser
from pathlib import Path

from msgspec import DecodeError, Struct, json

from ...errors import ConfigError
from .gguf import is_gguf, read_chat_templates
from .hub import HubModel

# In the order of precedence that transformers uses.
_TEMPLATE_FILE_NAMES = (
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
)
_TOOL_TEMPLATE_FILE_NAME = "additional_chat_templates/tool_use.jinja"
_MAX_FILE_BYTES = 32 << 20


class Sources(Struct, frozen=True):
    """Jinja text. A model may have a second template for requests with tools."""

    default: str
    tool_use: str | None = None


class _NamedTemplate(Struct):
    name: str
    template: str


class _TokenizerConfig(Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


def load_templates(source: str | PathLike[str]) -> Sources | None:
    """Load the templates at `source`; None for a model that has no Jinja template.

    Raises:
        ConfigError: `source` does not exist or cannot be read.
    """
    if isinstance(source, str) and ("{{" in source or "{%" in source):
        return Sources(source)
    try:
        path = Path(expanduser(source))
        if path.is_dir():
            return _load_directory(path)
        if path.exists():
            sources = _load_file(path)
            if sources is None and path.name in _TEMPLATE_FILE_NAMES:
                sources = _load_directory(path.parent)  # it may be in a sibling file
            if sources is None and not is_gguf(path):
                raise ConfigError(f"{str(source)!r} contains no chat template")
            return sources
        model = HubModel.parse_id(source) if isinstance(source, str) else None
        if model:
            return _load_hub_model(model)
    except OSError as error:
        raise ConfigError(
            f"cannot read template {str(source)!r}: {error.strerror or error}"
        ) from error
    raise ConfigError(
        f"template {str(source)!r} is not a file, a directory, a Hugging Face id "
        "or Jinja text"
    )


def _load_model_files(find_file: Callable[[str], Path | None]) -> Sources | None:
    """Load a model's templates. `find_file` returns the path of a file, if any."""
    for name in _TEMPLATE_FILE_NAMES:
        path = find_file(name)
        sources = _load_file(path) if path else None
        if sources:
            tool_path = find_file(_TOOL_TEMPLATE_FILE_NAME)
            tool_sources = _load_file(tool_path) if tool_path else None
            if tool_sources:
                return Sources(sources.default, tool_sources.default)
            return sources
    return None


def _load_directory(directory: Path) -> Sources | None:
    def find_file(name: str) -> Path | None:
        return directory / name if (directory / name).exists() else None

    sources = _load_model_files(find_file)
    for path in sorted(directory.glob("*.gguf")):
        sources = sources or _load_file(path)
    return sources


def _load_hub_model(model: HubModel) -> Sources | None:
    paths = []

    def find_file(name: str) -> Path | None:
        is_optional = name == _TOOL_TEMPLATE_FILE_NAME
        paths.append(model.download_file(name, is_optional=is_optional))
        return paths[-1]

    if model.quantization:
        gguf_path = model.find_cached_gguf()
        if gguf_path:
            return _load_file(gguf_path)
    else:
        sources = _load_model_files(find_file)
        if any(paths):
            return sources
    template = model.fetch_gguf_template()
    if template:
        return Sources(template)
    # A mirror answers the same for a misspelt name.
    raise ConfigError(
        f"{model.source!r} is not a local path, and Hugging Face has no tokenizer "
        "config or GGUF chat template for it"
    )


def _load_file(path: Path) -> Sources | None:
    if is_gguf(path):
        templates = read_chat_templates(path)
        if "default" not in templates:
            return None
    else:
        templates = _read_text_templates(path)
        if not templates:
            return None
    if "default" not in templates and len(templates) > 1:
        names = ", ".join(repr(name) for name in templates)
        raise ConfigError(f"{path} has templates named {names}, but none is 'default'")
    default = templates.get("default") or next(iter(templates.values()))
    return Sources(default, templates.get("tool_use"))


def _read_text_templates(path: Path) -> dict[str, str]:
    """Return the templates in a Jinja file or a JSON config, by name."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ConfigError(
            f"{path} is over {_MAX_FILE_BYTES >> 20} MiB; pass the template itself, "
            "or a GGUF file"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json":
            return {"default": text} if text else {}
        template = json.decode(text, type=_TokenizerConfig).chat_template
    except (UnicodeDecodeError, DecodeError) as error:
        raise ConfigError(
            f"{path} is not a UTF-8 template or tokenizer config: {error}"
        ) from error
    if not template:
        return {}
    if isinstance(template, list):
        return {entry.name: entry.template for entry in template}
    return {"default": template} if isinstance(template, str) else template
