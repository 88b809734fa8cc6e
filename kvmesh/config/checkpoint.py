"""A model's files, in a folder or on the Hugging Face Hub."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvmesh.config.other_kinds import refuse_folder, refuse_name
from kvmesh.config.overrides import overridden
from kvmesh.config.settings import HubSettings
from kvmesh.core.errors import StartupError, first_line
from kvmesh.telemetry.logs import log

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. Those of a Hub model are downloaded to its cache as they are needed."""

    name: str
    folder: Path
    on_hub: bool
    cache_dir: str | None = None  # of the Hub's files, if not the usual one
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)  # of config.json

    @classmethod
    def of(cls, name: str, hub: HubSettings, code: bool = False) -> "Checkpoint":
        """As `open`, with everything that the flags say of a model's files."""
        checkpoint = cls.open(name, hub.revision, code, hub.download_dir)
        return replace(checkpoint, overrides=hub.config_overrides)

    @classmethod
    def open(
        cls,
        name: str,
        revision: str | None = None,
        code: bool = False,
        cache_dir: str | None = None,
        config_file: str = "config.json",
    ) -> "Checkpoint":
        """Fetch the config and the tokenizer, but no weights; Python files only with `code`."""
        folder = Path(name).expanduser()
        if folder.is_dir() and revision:
            raise StartupError(f"{name} is a folder, which has no revisions; drop --revision")
        if folder.is_dir():
            return cls(name, folder, on_hub=False)
        refuse_name(name, folder)
        if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise StartupError(f"{name} is not a folder; name a model's folder or its Hub name")
        cache_dir = str(Path(cache_dir).expanduser()) if cache_dir else None
        folder = _fetch_small_files(name, revision, code, cache_dir, config_file)
        checkpoint = cls(name, folder, on_hub=True, cache_dir=cache_dir)
        for file in checkpoint._missing_files():  # left out by an outage or an offline cache
            checkpoint.fetch(file)
        return checkpoint

    @property
    def commit(self) -> str | None:
        """The revision that gives other processes these very files: the snapshot's name."""
        return self.folder.name if self.on_hub else None

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def refuse_other_kinds(self) -> None:
        """If it lacks a model's files, this may say what it is instead, such as an adapter."""
        refuse_folder(self.name, self.folder, self.on_hub)

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self.has, _VOCABULARIES))

    def tokenizer_digest(self) -> str:
        """A short hash of the files that decide a prompt's ids, or "" if there is no tokenizer."""
        if not self.has_tokenizer:
            return ""
        vocabulary = _vocabulary_files(has_tokenizer_json=self.has("tokenizer.json"))
        digest = hashlib.sha256()
        for file in filter(self.has, [*vocabulary, *_TOKENIZER_SETTINGS]):
            try:
                content = (self.folder / file).read_bytes()
            except OSError as error:
                message = f"cannot read {file} of {self.name}: {error}; restore it"
                raise StartupError(message) from None
            digest.update(f"{file} {len(content)}\n".encode())
            digest.update(content)
        return digest.hexdigest()[:16]

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in a file, or an empty one if there is no such file."""
        if not self.has(file):
            return {}
        try:
            content = json.loads((self.folder / file).read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {file} of {self.name}: {error}; restore it") from None
        if not isinstance(content, dict):
            raise StartupError(f"{file} of {self.name} is not a JSON object; restore it")
        return overridden(content, self.overrides) if file == "config.json" else content

    def fetch(self, file: str) -> Path | None:
        """The path of a large file, downloaded first if need be, or None if there is none."""
        if self.has(file):
            return self.folder / file
        if not self.on_hub:
            return None
        from huggingface_hub import hf_hub_download

        if self._is_absent(file):
            return None
        log.info("downloading %s", file)
        try:
            return Path(
                hf_hub_download(self.name, file, revision=self.commit, cache_dir=self.cache_dir)
            )
        except Exception as error:
            if _http_status(error) == 404:
                return None
            raise StartupError(
                f"cannot download {file} of {self.name}: {_explain(error)}"
            ) from None

    def _missing_files(self) -> list[str]:
        """The files that bear on answers, which the Hub has or may have, but the cache lacks."""
        listed = self._listing()
        if listed is not None:
            vocabulary = _vocabulary_files(has_tokenizer_json="tokenizer.json" in listed)
            wanted = ["config.json", "generation_config.json", *vocabulary, *_TOKENIZER_SETTINGS]
        elif self.has_tokenizer:  # transformers filled the cache, with only what it had need of
            wanted = ["tokenizer_config.json"]
        else:
            has_weights = any(f.suffix in (".safetensors", ".bin") for f in self.folder.iterdir())
            model_alone = has_weights and not self.has("tokenizer_config.json")
            wanted = [] if model_alone else list(_VOCABULARIES)
        return [file for file in wanted if not self.has(file) and not self._is_absent(file)]

    def _is_absent(self, file: str) -> bool:
        """Whether the Hub has said that there is no such file. An outage says nothing."""
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        listed = self._listing()
        if listed is not None:
            return file not in listed
        return (
            try_to_load_from_cache(self.name, file, revision=self.commit, cache_dir=self.cache_dir)
            is _CACHED_NO_EXIST
        )

    def _listing(self) -> set[str] | None:
        """The names of the revision's files, if a download has stored them."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            return {
                file.path
                for file in get_cached_repo_tree(
                    self.name, revision=self.commit, cache_dir=self.cache_dir
                )
            }
        except CachedRepoTreeNotFoundError:
            return None

    def eos_token_ids(self) -> frozenset[int]:
        for file in "generation_config.json", "config.json":
            config = self.read_json(file)
            ids = config.get("eos_token_id")
            if ids is None and isinstance(config.get("text_config"), dict):
                ids = config["text_config"].get("eos_token_id")
            if ids is not None:
                listed = ids if isinstance(ids, list) else [ids]
                if any(type(id) is not int for id in listed):
                    raise StartupError(f"{file} has eos_token_id={ids!r}; use token ids")
                return frozenset(listed)
        return frozenset()


def _vocabulary_files(has_tokenizer_json: bool) -> list[str]:
    """The files that give the vocabulary. Beside tokenizer.json, the older forms are not read."""
    return ["tokenizer.json"] if has_tokenizer_json else [*_VOCABULARIES, "merges.txt"]


def _http_status(error: BaseException | None) -> int | None:
    """The Hub's HTTP status behind an error. Its library reports most as a miss in the cache."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code
        error = error.__cause__
    return None


def _explain(error: Exception) -> str:
    """The cause of a failed download, and its cure."""
    from huggingface_hub import constants

    status = _http_status(error)
    if status is None and constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and the cache lacks it; check the name, or unset that once"
    if status is None:
        return f"{first_line(error.__cause__ or error)}; check the network and the free disk space"
    cures = {
        401: "check the name and HF_TOKEN",
        403: "check that HF_TOKEN may read it, and that no proxy forbids it",
        404: "check the name, the revision and HF_TOKEN",
        429: "wait and try again, or set HF_TOKEN for a higher rate limit",
    }
    return f"the Hub answered {status}; {cures.get(status, 'try again later')}"


def _fetch_small_files(
    name: str, revision: str | None, code: bool, cache_dir: str | None, config_file: str
) -> Path:
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    patterns = [*_SMALL_FILES, "*.py"] if code else _SMALL_FILES
    try:
        with disable_progress_bars():
            return _snapshot(name, revision, patterns, cache_dir, config_file)
    except GatedRepoError:
        raise StartupError(
            f"{name} is gated; accept its terms on huggingface.co and set HF_TOKEN"
        ) from None
    except Exception as error:
        # The Hub is out of reach, but the cache may hold all the files that matter.
        if partial := getattr(error, "snapshot_path", None):
            return Path(partial)
        named = f"{name} at {revision}" if revision else name
        raise StartupError(
            f"{named} is not a folder and cannot be fetched from the Hugging Face Hub: "
            f"{_explain(error)}"
        ) from None


def _snapshot(
    name: str, revision: str | None, wanted: list[str], cache_dir: str | None, config_file: str
) -> Path:
    """Download the top-level files that match these patterns, and return their folder."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def download(commit: str | None) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=commit,
                cache_dir=cache_dir,
                allow_patterns=wanted,
                ignore_patterns="*/*",
            )
        )

    try:
        return download(revision)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        if _http_status(error) != 404:
            raise
    # A mirror's API may name a commit that it does not hold. A file names the one that it does.
    held = Path(hf_hub_download(name, config_file, revision=revision, cache_dir=cache_dir))
    return download(held.parent.name)
