"""A model from the Hub or a directory. Its config and tokenizer load eagerly, and its weights lazily."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cached_property, partial
from logging import LogRecord, getLogger
from typing import Any, cast

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.modeling_utils import get_state_dict_dtype, load_state_dict
from transformers.utils import logging

from basinscope.core.errors import InputError, format_choices
from basinscope.core.types import Dtype
from basinscope.model.batch_tokenization import TokenizedText, tokenize_batch
from basinscope.model.chat_template import TemplateSource
from basinscope.model.checkpoint import Checkpoint, compute_file_digest, get_context_length, translate_load_errors
from basinscope.model.devices import choose_device, choose_device_map, get_weight_memory, release_memory
from basinscope.model.edits import ReplaceEdit
from basinscope.model.engine import Engine
from basinscope.model.head.output_head import OutputHead, load_output_head
from basinscope.model.lora import apply_adapter, check_adapter_shapes
from basinscope.model.metadata_cache import get_library_versions
from basinscope.model.requests import LogitMetric, Request

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Model:
    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None,
        device: str,
        dtype: str,
        trust_remote_code: bool,
        adapter: str | None = None,
        allow_other_model: bool = False,
    ) -> None:
        self.device = choose_device(device)
        self.checkpoint = Checkpoint(name, revision, adapter)
        self.name, self.revision = self.checkpoint.name, self.checkpoint.revision
        self.adapter = self.checkpoint.adapter.pinned_name if self.checkpoint.adapter else None
        """The LoRA adapter's absolute path or `USER/REPO@COMMIT`. `name` and `revision` are its base model's."""
        self.trust_remote_code = trust_remote_code
        self._fingerprint: str | None = None
        self._hub_options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": trust_remote_code}
        with translate_load_errors(self.name, "config"):
            self.config = AutoConfig.from_pretrained(self.name, **self._hub_options)
        self.checkpoint.check_architecture(self.get_setting)
        self._auto_class = self._choose_auto_class()
        self.dtype = self._choose_dtype(dtype)
        tokenizer_files = self.checkpoint.tokenizer_files
        self.tokenizer = load_tokenizer(tokenizer_files.name, tokenizer_files.revision, trust_remote_code)
        with translate_load_errors(self.name, "config"):
            text_config = self.config.get_text_config()
            self.block_count: int = text_config.num_hidden_layers
            self.width: int = text_config.hidden_size
        self.context = get_context_length(self.get_setting)
        self._adapts_tied_weight = False
        if self.checkpoint.adapter:
            meta_network = self._create_meta_network()
            self._adapts_tied_weight = check_adapter_shapes(meta_network, self.checkpoint.adapter, self.name)
            if not allow_other_model:
                self.checkpoint.check_adapter_base()

    def get_setting(self, name: str) -> Any:
        """Return the text config's value of `name`, or None."""
        return getattr(self.config.get_text_config(), name, None)

    @property
    def chat_template(self) -> TemplateSource | None:
        return self.tokenizer.chat_template or self._processor_chat_template

    @cached_property
    def _processor_chat_template(self) -> TemplateSource | None:
        """A multimodal checkpoint may have its template only in chat_template.json, which no tokenizer reads."""
        with translate_load_errors(self.name, "chat template"):
            return self.checkpoint.tokenizer_files.read_chat_template()

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    @property
    def special_tokens(self) -> dict[str, Any]:
        return self.tokenizer.special_tokens_map

    @cached_property
    def runtime_fingerprint(self) -> str:
        """A SHA-256 of what changes a result and is not in `provenance`: tokenizer rules, end tokens, custom code."""
        tokenizer_rules = self.tokenizer.backend_tokenizer.to_str() if self.tokenizer.is_fast else None
        with translate_load_errors(self.name, "generation config"):
            end_ids = self.checkpoint.read_optional_json("generation_config.json").get("eos_token_id")
        description = [tokenizer_rules, self.special_tokens, end_ids, self.checkpoint.get_code_digests()]
        return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()

    @property
    def fingerprint(self) -> str:
        return self._download_weights()

    @cached_property
    def engine(self) -> Engine:
        return self._create_engine()

    def load_weights(self) -> None:
        """Load the weights onto the device now, instead of on the first use of `engine`."""
        if "engine" not in vars(self):
            self.engine = self._create_engine()

    def _download_weights(self) -> str:
        """Download the weights once, if they fit in memory, and return their fingerprint at that time."""
        if self._fingerprint is None:
            self._require_weight_memory()
            self._fingerprint = self._compute_fingerprint(download=True)
        return self._fingerprint

    def _compute_fingerprint(self, *, download: bool) -> str:
        fingerprint = self.checkpoint.compute_weights_fingerprint(download=download)
        if self._adapts_tied_weight:  # release 0.3.0 computed another model from the same files
            return hashlib.sha256(f"{fingerprint} untied".encode()).hexdigest()
        return fingerprint

    def check_adapter_merge(self, provenance: dict[str, Any]) -> None:
        """Refuse the `provenance` of this model as release 0.3.0 loaded it, with a message that gives the cause."""
        compute_fingerprint = self.checkpoint.compute_weights_fingerprint
        if self._adapts_tied_weight and provenance.get("fingerprint") == compute_fingerprint(download=False):
            raise InputError(
                "The store is from release 0.3.0, which merged the adapter into a tied weight, so its vectors and "
                "results may be wrong. Capture again with --overwrite."
            )

    def _create_engine(self) -> Engine:
        self._download_weights()
        self.unload()  # the output head, if it was loaded alone
        # Remote code and quantization libraries can change while the checkpoint's files do not.
        model_key = None if self.trust_remote_code or self._is_quantized else self.checkpoint.get_signature()
        with translate_load_errors(self.name, "weights"), _hide_progress_bars():
            network, loading_info = self._auto_class.from_pretrained(
                self.name,
                dtype=_DTYPES[self.dtype],
                device_map=self._choose_device_map(),
                output_loading_info=True,
                **self._hub_options,
            )
            if missing_keys := sorted(loading_info["missing_keys"]):
                raise InputError(
                    f"The checkpoint of {self.name!r} lacks weights that would stay random: "
                    f"{format_choices(missing_keys, 3)}. "
                    "Use a complete causal language model."
                )
            if self.checkpoint.adapter:
                if "disk" in getattr(network, "hf_device_map", {}).values():
                    raise InputError(
                        f"Part of model {self.name!r} did not fit in memory and stays on disk, where an adapter cannot "
                        "be applied. Use a larger machine, or save the merged model and pass that."
                    )
                network = apply_adapter(network, self.checkpoint.adapter)
            if self.dtype == "float32":
                _disable_bfloat16_kernels(network)
            _add_end_token(network.generation_config, self.tokenizer.eos_token_id)
            return Engine(network, model_key)

    def apply_output_head(self, vectors: np.ndarray, metric: LogitMetric) -> np.ndarray:
        """Return `metric` of the logits of each output of the last block. It loads the blocks only if it must."""
        # The engine's CPU kernels round differently, so a CPU keeps one path. A GPU may lack memory for a second head.
        if (self.device == "cpu" or "engine" not in vars(self)) and (head := self._output_head):
            logits = head.compute_logits(vectors)
            return metric(logits, logits[:, :0]).cpu().numpy()
        requests = [Request([0], [ReplaceEdit(self.block_count - 1, vector)], metric=metric) for vector in vectors]
        return np.array([response.value for response in self.engine.run(requests)])

    @cached_property
    def _output_head(self) -> OutputHead | None:
        with translate_load_errors(self.name, "weights"):
            with init_empty_weights(include_buffers=False):
                options = {"dtype": _DTYPES[self.dtype], "trust_remote_code": self.trust_remote_code}
                network = self._auto_class.from_config(deepcopy(self.config), **options)
            return load_output_head(network, self.checkpoint, self.device)

    def unload(self) -> None:
        """Free the weights. They are loaded again if the model has to run."""
        if names := vars(self).keys() & {"engine", "_output_head"}:
            for name in names:
                delattr(self, name)
            release_memory()

    def get_provenance(self, *, download: bool = True) -> dict[str, Any]:
        """Without `download`, the weights are neither downloaded nor required to fit in memory."""
        fingerprint = self.fingerprint if download else self._fingerprint or self._compute_fingerprint(download=False)
        versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
        return {
            "model": self.name,
            "revision": self.revision,
            **({"adapter": self.adapter} if self.adapter else {}),
            "fingerprint": fingerprint,
            "config_fingerprint": compute_file_digest(self.checkpoint.config_file),
            "tokenizer": type(self.tokenizer).__name__,
            "tokenizer_fingerprint": self._tokenizer_fingerprint,
            "chat_template": self.chat_template,
            "blocks": self.block_count,
            "dtype": self.dtype,
            "device": self.device,
            "versions": versions | get_library_versions(["peft"] if self.adapter else []),
        }

    def tokenize(self, texts: list[str], *, add_special_tokens: bool) -> list[TokenizedText]:
        if self.tokenizer.is_fast:
            return tokenize_batch(self.tokenizer.backend_tokenizer, texts, add_special_tokens)
        encoded = self.tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)
        return [(ids, np.zeros(len(ids), np.int32)) for ids in encoded["input_ids"]]  # it reports no offsets

    def tokenize_continuation(self, text: str) -> list[int]:
        """Tokenized alone, text would get a leading space from SentencePiece."""
        anchor, joined, standalone = self.tokenizer(["\n", f"\n{text}", text], add_special_tokens=False)["input_ids"]
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else standalone

    def round_to_dtype(self, values: np.ndarray) -> np.ndarray:
        """Round `values` to the model's dtype, and return them as float64."""
        return torch.tensor(values).to(_DTYPES[self.dtype]).double().numpy()

    def clamp_max_new_tokens(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        """Limit `max_new_tokens` to the context that remains after `prompt`."""
        return max_new_tokens if self.context is None else min(max_new_tokens, self.context - len(prompt) + 1)

    def decode_continuation(self, prompt: Sequence[int], new_tokens: Sequence[int]) -> str:
        """The text that new tokens add. Decoded alone, SentencePiece tokens would lose their leading space."""
        prompt_text, full_text, standalone = (
            self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
            for tokens in (prompt, [*prompt, *new_tokens], new_tokens)
        )
        return full_text[len(prompt_text) :] if full_text.startswith(prompt_text) else standalone

    @cached_property
    def _tokenizer_fingerprint(self) -> str:
        """A SHA-256 of the vocabulary, template and a sample's ids. The files would change on every save."""
        sample = self.tokenizer(" A sample: 1,234 Café\n")["input_ids"]
        vocabulary = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        corrections = ["fix_mistral_regex"] if _get_regex_fix(self.tokenizer) else []
        description = json.dumps([vocabulary, self.tokenizer.chat_template, sample, *corrections], sort_keys=True)
        return hashlib.sha256(description.encode()).hexdigest()

    def _choose_auto_class(self) -> Any:
        if type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:  # such as Mistral 3 and Qwen3-VL
            return AutoModelForImageTextToText
        if not self.trust_remote_code:
            raise InputError(f"Model {self.name!r} is a {self.config.model_type}, not a causal language model.")
        return AutoModelForCausalLM

    def _choose_dtype(self, dtype: str) -> Dtype:
        if dtype == "auto":
            checkpoint_dtype = self.device != "cpu" and (self.checkpoint.find_dtype() or self._read_pickle_dtype())
            dtype = checkpoint_dtype if checkpoint_dtype and checkpoint_dtype in _DTYPES else "float32"
        if dtype not in _DTYPES:
            raise InputError(f"Unknown dtype {dtype!r}. Use auto, {', '.join(_DTYPES)}.")
        return cast("Dtype", dtype)

    def _read_pickle_dtype(self) -> str:
        """A pytorch_model.bin has no header, so this downloads its first shard."""
        with translate_load_errors(self.name, "weights"):
            path = self.checkpoint.get_file(self.checkpoint.list_weight_files()[0])
            return str(get_state_dict_dtype(load_state_dict(path, map_location="meta"))).removeprefix("torch.")

    @property
    def _is_quantized(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    def _choose_device_map(self) -> str | None:
        return choose_device_map(self.device, 0 if self._is_quantized else self.weight_bytes)

    @cached_property
    def weight_bytes(self) -> int:
        """For quantized weights it is a lower bound, since transformers expands those that a device cannot run."""
        if self._is_quantized:
            return self.checkpoint.get_weight_file_bytes()
        return self._create_meta_network().num_parameters() * _DTYPES[self.dtype].itemsize

    def _create_meta_network(self) -> Any:
        with translate_load_errors(self.name, "config"), torch.device("meta"):
            return self._auto_class.from_config(deepcopy(self.config), trust_remote_code=self.trust_remote_code)

    @property
    def fits_on_device(self) -> bool:
        return self.weight_bytes <= get_weight_memory(self.device) and self._choose_device_map() != "auto"

    def _require_weight_memory(self) -> None:
        if (required_bytes := self.weight_bytes) > (available_bytes := get_weight_memory(self.device)):
            precision = "quantized form" if self._is_quantized else self.dtype
            dtype_hint = "--dtype bfloat16 (half the size), " if precision == "float32" else ""
            raise InputError(
                f"Model {self.name!r} needs {required_bytes / 1e9:.1f} GB in {precision}, and this machine has "
                f"{available_bytes / 1e9:.1f} GB. Use {dtype_hint}a smaller model or a larger machine."
            )


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    with translate_load_errors(name, "tokenizer"):
        load = partial(AutoTokenizer.from_pretrained, name, revision=revision, trust_remote_code=trust_remote_code)
        with _hide_log_message("transformers.tokenization_utils_tokenizers", "with an incorrect regex pattern"):
            tokenizer = load()
        if _get_regex_fix(tokenizer) is False:  # the option would change the class of some other tokenizers
            tokenizer = load(fix_mistral_regex=True)
        # From a directory with no tokenizer files, transformers builds an empty tokenizer and does not raise.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise FileNotFoundError("It has no tokenizer files; save them with tokenizer.save_pretrained.")
    return tokenizer


def _get_regex_fix(tokenizer: Any) -> bool | None:
    """For a Mistral tokenizer that was saved with a wrong pattern, whether transformers corrected it. Else None."""
    return getattr(tokenizer.backend_tokenizer, "fix_mistral_regex", None) if tokenizer.is_fast else None


def _add_end_token(generation_config: Any, token_id: int | None) -> None:
    """Some chat models end a turn with the tokenizer's EOS, which their generation config does not list."""
    configured = generation_config.eos_token_id
    end_ids = [configured] if isinstance(configured, int) else list(configured or ())
    if token_id is not None and token_id not in end_ids:
        generation_config.eos_token_id = [*end_ids, token_id]


def _disable_bfloat16_kernels(network: Any) -> None:
    """On a CPU with AVX512-BF16, bitsandbytes multiplies 4-bit weights in bfloat16, whatever the model's dtype."""
    for module in network.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


@contextmanager
def _hide_log_message(logger_name: str, text: str) -> Iterator[None]:
    def is_other_message(record: LogRecord) -> bool:
        return text not in record.getMessage()

    (logger := getLogger(logger_name)).addFilter(is_other_message)
    try:
        yield
    finally:
        logger.removeFilter(is_other_message)


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Hide the progress bars of transformers, unless stderr is a terminal."""
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
