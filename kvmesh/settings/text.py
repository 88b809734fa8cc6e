"""Where a model and its tokenizer come from, and how its text is read."""

from dataclasses import dataclass

from kvmesh.settings.rules import Settings, setting


@dataclass(frozen=True)
class HubSettings(Settings):
    revision: str | None = setting(None, "A branch, tag or commit of the model on the Hub.")


@dataclass(frozen=True)
class TextSettings(Settings):
    tokenizer: str | None = setting(None, "Take the tokenizer of this Hub name or folder.")
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    trust_remote_code: bool = setting(
        False, "Run the tokenizer's own Python code. A model's code never runs."
    )
