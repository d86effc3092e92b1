"""Names of models and adapters on the Hugging Face Hub."""

import re
from collections.abc import Mapping
from typing import Any

# The names that sae-lens's releases use, and those on Hugging Face.
_MODEL_ALIASES = {"gpt2-small": "gpt2", "mistral-7b": "mistral-7b-v0.1", "gemma-3-270m-pt": "gemma-3-270m"}


def is_pinned_name(name: str | None) -> bool:
    """Whether `name` is `USER/REPO@COMMIT`, as opposed to a directory's path or base name."""
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+@[0-9a-f]{40}", name or ""))


def format_model_name(provenance: Mapping[str, Any]) -> str:
    adapter = provenance.get("adapter")
    return f"{provenance.get('model')}{f' with adapter {adapter}' if adapter else ''}"


def normalize_model_name(model: str) -> str:
    """The name without its organization or directory, so that mirrors and local copies of a model compare equal."""
    name = re.split(r"[/\\]", model.lower().rstrip("/\\"))[-1].removeprefix("meta-").replace("gemma-v3", "gemma-3")
    name = re.sub(r"(-unsloth)?-bnb-4bit$", "", name)
    return _MODEL_ALIASES.get(name, name)
