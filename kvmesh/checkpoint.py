"""A model's files, in a folder or on the Hugging Face Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvmesh.errors import StartupError, first_line
from kvmesh.logs import log

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    on_hub: bool

    @classmethod
    def open(cls, name: str) -> "Checkpoint":
        """Fetch the config and the tokenizer, but no weights."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            checkpoint = cls(name, folder, on_hub=False)
        elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise StartupError(f"{name} is not a folder; name a model's folder or its Hub name")
        else:
            checkpoint = cls(name, _fetch_small_files(name), on_hub=True)
        if not checkpoint.has("config.json"):
            raise StartupError(f"{name} has no config.json; use a model in transformers' format")
        return checkpoint

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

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
        return content

    def fetch(self, file: str) -> Path:
        """The path of a large file, downloaded first if need be."""
        if self.has(file):
            return self.folder / file
        cure = "restore it, or try --load-format dummy"
        if not self.on_hub:
            raise StartupError(f"{self.name} has no {file}; {cure}")
        from huggingface_hub import hf_hub_download

        log.info("downloading %s", file)
        try:  # a snapshot's folder is named for its commit
            return Path(hf_hub_download(self.name, file, revision=self.folder.name))
        except Exception as error:
            raise StartupError(
                f"cannot download {file} of {self.name} ({first_line(error)}); check the network "
                "and that the model has safetensors weights"
            ) from None

    def eos_token_ids(self) -> frozenset[int]:
        for file in "generation_config.json", "config.json":
            ids = self.read_json(file).get("eos_token_id")
            if ids is not None:
                return frozenset(ids if isinstance(ids, list) else [ids])
        return frozenset()


def _fetch_small_files(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"))
    except GatedRepoError:
        raise StartupError(
            f"{name} is gated; accept its terms on huggingface.co and set HF_TOKEN"
        ) from None
    except Exception as error:
        raise StartupError(
            f"model {name} is not a folder and cannot be fetched from the Hugging Face Hub "
            f"({type(error).__name__}); check the name, the network and HF_TOKEN"
        ) from None
