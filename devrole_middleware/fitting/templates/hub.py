"""Fetches template files and GGUF metadata from Hugging Face, or from its cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from ...errors import ConfigError

_METADATA_TIMEOUT_SECONDS = 10
# The forms that transformers, `llama-server -hf`, `ollama run` and a browser use.
_HUB_ID_PATTERN = re.compile(
    r"""(?: (?:https?://)? (?:hf|huggingface)\.co/ | hf:// )?
    (?P<repo> \w[\w.-]*/\w[\w.-]* ) (?<!\.jinja)(?<!\.json)(?<!\.gguf)
    (?: :(?P<quantization> [\w.-]+ ) )?
    (?: (?:@|/tree/) (?P<revision> [\w./-]+? ) )? /?""",
    re.VERBOSE,
)


class HubModel(NamedTuple):
    """A model on Hugging Face. `source` is the id as the user wrote it."""

    source: str
    repo: str
    quantization: str | None
    revision: str | None

    @classmethod
    def parse_id(cls, source: str) -> Self | None:
        """Parse the Hugging Face id `source`; None if it is not one."""
        match = _HUB_ID_PATTERN.fullmatch(source)
        return cls(source, **match.groupdict()) if match else None

    def download_file(self, name: str, *, is_optional: bool = False) -> Path | None:
        """Return the local path of the file `name`; None if the model has none.

        Args:
            is_optional: Also return None if it is unknown whether the file exists.
        """
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        with self._convert_errors():
            try:
                return Path(hf_hub_download(self.repo, name, revision=self.revision))
            except errors.LocalEntryNotFoundError as error:
                # A mirror's 404 lacks the header by which the library recognises one.
                cause = error.__cause__
                if is_optional or (
                    isinstance(cause, errors.HfHubHTTPError)
                    and cause.response.status_code == 404
                ):
                    return None
                if try_to_load_from_cache(self.repo, name, revision=self.revision):
                    return None  # the cache records that the file does not exist
                raise ConfigError(
                    f"{self.source!r} is not a local path, Hugging Face is offline or "
                    f"cannot be reached, and its cache does not say whether there is a "
                    f"{name}. Pass the model's directory instead"
                ) from error
            except errors.EntryNotFoundError:
                return None

    def find_cached_gguf(self) -> Path | None:
        """Return a GGUF file of `quantization` that is already in the cache."""
        from huggingface_hub import errors, scan_cache_dir

        try:
            cached_repos = scan_cache_dir().repos
        except errors.CacheNotFound:
            return None
        suffix = f"{self.quantization}.gguf".lower()
        if self.quantization == "latest":
            suffix = ".gguf"
        paths = []
        for repo in cached_repos:
            if repo.repo_id.lower() != self.repo.lower():
                continue
            for revision in repo.revisions:
                if (self.revision or "main") in (revision.commit_hash, *revision.refs):
                    paths += [
                        file.file_path
                        for file in revision.files
                        if _is_model_gguf(file.file_name.lower(), suffix)
                    ]
        return min(paths, default=None)

    def fetch_gguf_template(self) -> str | None:
        """Return the template that Hugging Face has read from the GGUF files."""
        from huggingface_hub import errors, model_info

        with self._convert_errors():
            try:
                info = model_info(
                    self.repo,
                    revision=self.revision,
                    expand=["gguf"],
                    timeout=_METADATA_TIMEOUT_SECONDS,
                )
            except errors.HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return None
                raise
        template = (info.gguf or {}).get("chat_template")
        return template if isinstance(template, str) else None

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        prefix = f"{self.source!r} is not a local path, and Hugging Face"
        try:
            yield
        except ConfigError:
            raise
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ConfigError(f"{prefix} rejected it: {error}") from error
        except Exception as error:  # the errors of its HTTP library vary by version
            raise ConfigError(f"{prefix} cannot be reached: {error!r}") from error


def _is_model_gguf(file_name: str, suffix: str) -> bool:
    # Only the first shard of a split file has the metadata.
    unsplit_name = re.sub(r"-00001-of-\d+", "", file_name)
    return unsplit_name.endswith(suffix) and "mmproj" not in file_name
