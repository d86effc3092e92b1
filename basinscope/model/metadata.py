"""A model's size and tokenizer, read from its config files, so that a dry run does not need torch."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from basinscope.core.errors import InputError
from basinscope.model import AdapterSource, require_model_extra
from basinscope.model.batch_tokenization import TokenizedText, tokenize_batch
from basinscope.model.chat_template import TemplateSource
from basinscope.model.checkpoint import Checkpoint, Repository, get_context_length, translate_load_errors


class ModelMetadata:
    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None,
        device: str,
        dtype: str,
        adapter: AdapterSource | None = None,
        allow_other_model: bool = False,
    ) -> None:
        checkpoint = Checkpoint(name, revision, adapter)
        if not allow_other_model:
            checkpoint.check_adapter_base()
        self.name, self._tokenizer_files = checkpoint.name, checkpoint.tokenizer_files
        self.adapter = checkpoint.adapter.pinned_name if checkpoint.adapter else None
        with translate_load_errors(self.name, "config"):
            full_config = checkpoint.config
            config = self._text_config = full_config.get("text_config", full_config)
            checkpoint.check_architecture(config.get)
            self.block_count: int = _require_setting(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
            self.width: int = _require_setting(config, "hidden_size", "n_embd", "n_embed", "d_model")
            self.context = get_context_length(config.get)
        # A dry run estimates a capture on another machine, so `auto` assumes a GPU and the checkpoint's dtype.
        self.dtype: str = "float32" if dtype == "auto" else dtype
        if dtype == "auto" and device != "cpu":
            with suppress(InputError):  # a dry run does not require the weights
                self.dtype = checkpoint.find_dtype() or self.dtype
        with translate_load_errors(self.name, "tokenizer"):
            self._tokenizer = _load_tokenizer(self._tokenizer_files)

    def get_setting(self, name: str) -> Any:
        """Return the text config's value of `name`, or None."""
        return self._text_config.get(name)

    @cached_property
    def chat_template(self) -> TemplateSource | None:
        with translate_load_errors(self.name, "chat template"):
            return self._tokenizer_files.read_chat_template()

    @cached_property
    def special_tokens(self) -> dict[str, Any]:
        with translate_load_errors(self.name, "tokenizer"):
            settings = self._tokenizer_files.read_optional_json("special_tokens_map.json")
            settings |= self._tokenizer_files.read_optional_json("tokenizer_config.json")
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def tokenize(self, texts: list[str], *, add_special_tokens: bool) -> list[TokenizedText]:
        return tokenize_batch(self._tokenizer, texts, add_special_tokens)


def _load_tokenizer(files: Repository) -> Tokenizer:
    if path := files.get_optional_file("tokenizer.json"):
        return Tokenizer.from_file(str(path))
    with require_model_extra():  # only transformers converts the older vocabulary files
        from basinscope.model.loading import load_tokenizer
    return load_tokenizer(files.name, files.revision, trust_remote_code=False).backend_tokenizer


def _require_setting(config: dict[str, Any], *names: str) -> Any:
    for name in names:
        if name in config:
            return config[name]
    raise ValueError(f"config.json has no {names[0]}.")
