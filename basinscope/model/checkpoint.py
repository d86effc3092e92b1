"""Finds and fingerprints the files of a model and its adapter, in directories or on the Hub. Does not need torch."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from traceback import walk_tb
from typing import Any

from huggingface_hub import (
    file_exists,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    parse_safetensors_file_metadata,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open

from basinscope.core.errors import BasinscopeError, InputError, summarize_error
from basinscope.core.hub import normalize_model_name
from basinscope.model.metadata_cache import get_directory_signature, get_file_signature, get_or_compute_metadata

# In the order in which transformers prefers them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SAFETENSORS_DTYPES = {"F64": "float32", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# With these, an adapter is not a fixed change of the weights, or it names a module that peft imports.
_UNSUPPORTED_ADAPTER_KEYS = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
# These subtract a term from the base weights that loading cannot reproduce: it is random, or computed from data.
_IRREPRODUCIBLE_INITIALIZATIONS = ("pissa_niter", "corda", "astra", "lora_ga")
_ADAPTER_ORIGIN_KEYS = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode")
# Config keys that count parallel residual streams, as in Qwen4, DeepSeek V4 and Gemma 3n.
_STREAM_COUNT_KEYS = ("hc_count", "hc_mult", "altup_num_inputs")
_NAMED_TEMPLATE_DIRECTORY = "additional_chat_templates"
_SHARD_THREAD_COUNT = 8
_MIN_CACHED_DIGEST_BYTES = 1 << 24


@contextmanager
def translate_load_errors(name: str, component: str, kind: str = "model") -> Iterator[None]:
    """Convert an exception from the Hub or from transformers to a one-line `InputError`."""
    try:
        yield
    except BasinscopeError:
        raise
    except Exception as error:
        if _requires_remote_code(error):
            raise InputError(f"Model {name!r} runs its own code. If you trust it, pass --trust-remote-code.") from error
        if _is_access_denied(error):
            raise InputError(
                f"The Hub refused {kind} {name!r}: it is gated or private, or the name is wrong. Accept its licence "
                "on its Hugging Face page, then run `hf auth login` or set HF_TOKEN to a token of that account."
            ) from error
        raise InputError(
            f"Cannot load the {component} of {kind} {name!r}. Pass its directory, or an accessible name on "
            f"Hugging Face. ({summarize_error(error)})"
        ) from error


def _requires_remote_code(error: Exception) -> bool:
    """transformers has no exception class for this case, so it is identified by the function that raised it."""
    return any(frame.f_code.co_name == "resolve_trust_remote_code" for frame, _ in walk_tb(error.__traceback__))


def _is_access_denied(error: BaseException | None) -> bool:
    """Whether `error`, or an exception in its chain of causes, is an HTTP 401 or 403."""
    if error is None:
        return False
    return getattr(getattr(error, "response", None), "status_code", None) in (401, 403) or _is_access_denied(
        error.__cause__
    )


class Repository:
    """A directory, or a repository on the Hub."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        directory = Path(name).expanduser()
        self._directory = directory.resolve() if str(name) and directory.is_dir() else None
        self.name = str(self._directory or name)
        self.revision = revision

    def pin_revision(self, filename: str) -> Path | None:
        """Get the optional file, and use its commit from now on, since a branch can move."""
        if path := self.get_optional_file(filename):
            self.revision = None if self._directory else path.parent.name
        return path

    def has_file(self, filename: str) -> bool:
        """Whether the file exists, without downloading it."""
        if self._directory is None:
            return file_exists(self.name, filename, revision=self.revision)
        return (self._directory / filename).is_file()

    def _find_local_file(self, filename: str) -> Path | None:
        """Return the path of a file that needs no download."""
        if self._directory:
            return self.get_optional_file(filename)
        cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def is_adapter(self) -> bool:
        with translate_load_errors(self.name, "config"):
            return self.get_optional_file(_ADAPTER_CONFIG) is not None

    def get_file(self, filename: str) -> Path:
        """Return the local path of `filename`, after downloading it if necessary."""
        if self._directory is None:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        if not (self._directory / filename).is_file():
            raise FileNotFoundError(f"The directory has no {filename}.")
        return self._directory / filename

    def get_optional_file(self, filename: str) -> Path | None:
        if self._directory is None and re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            # The cache also records the files that a commit lacks, which saves a request.
            cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        try:
            return self.get_file(filename)
        except EntryNotFoundError, FileNotFoundError:
            return None

    def read_optional_json(self, filename: str) -> dict[str, Any]:
        path = self.get_optional_file(filename)
        return json.loads(path.read_bytes()) if path else {}

    def read_chat_template(self) -> str | dict[str, str] | None:
        """Return the template, or several by name, from the files in the order in which transformers prefers them."""
        # On the Hub, these are the templates that transformers has downloaded.
        config_file = self.get_optional_file("tokenizer_config.json") or self.get_file("config.json")
        names = [path.stem for path in (config_file.parent / _NAMED_TEMPLATE_DIRECTORY).glob("*.jinja")]
        paths = {
            name: self.get_optional_file(f"{_NAMED_TEMPLATE_DIRECTORY}/{name}.jinja") for name in {*names, "tool_use"}
        }
        paths["default"] = self.get_optional_file("chat_template.jinja")
        if templates := {name: path.read_text("utf-8") for name, path in paths.items() if path}:
            return templates["default"] if templates.keys() == {"default"} else templates
        template = self.read_optional_json("tokenizer_config.json").get("chat_template")
        template = template or self.read_optional_json("chat_template.json").get("chat_template")
        return {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template

    def get_signature(self) -> object:
        """Return a value that changes whenever one of the files does, without reading them."""
        if self._directory is None:
            return [self.name, self.revision]
        return [
            get_directory_signature(path) for path in (self._directory, self._directory / _NAMED_TEMPLATE_DIRECTORY)
        ]

    def get_code_digests(self) -> list[str]:
        """Return the digests of a local checkpoint's Python files. On the Hub, the revision identifies them."""
        return [compute_file_digest(path) for path in sorted(self._directory.glob("*.py"))] if self._directory else []


class LoraCheckpoint(Repository):
    """A LoRA adapter, as peft saves it."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        super().__init__(name, revision)
        with translate_load_errors(self.name, "config", "adapter"):
            config_file = self.pin_revision(_ADAPTER_CONFIG) or self.get_file(_ADAPTER_CONFIG)
            self.config: dict[str, Any] = json.loads(config_file.read_bytes())
            unsupported = {key: self.config[key] for key in _UNSUPPORTED_ADAPTER_KEYS if self.config.get(key)}
        if self.config.get("peft_type") != "LORA":
            unsupported = {"peft_type": self.config.get("peft_type")}
        elif self.config.get("task_type") not in (None, "CAUSAL_LM"):
            unsupported = {"task_type": self.config["task_type"]}
        for key, value in unsupported.items():
            raise InputError(
                f"Adapter {self.name!r} sets {key} to {value!r:.60}, which is not supported. "
                "Use a plain LoRA adapter of a causal language model, or save the merged model and pass that."
            )
        if (initialization := str(self.config.get("init_lora_weights"))).startswith(_IRREPRODUCIBLE_INITIALIZATIONS):
            raise InputError(
                f"Adapter {self.name!r} sets init_lora_weights to {initialization!r:.60}, so it was trained on "
                "modified base weights that cannot be reproduced. Save it with peft's "
                "path_initial_model_for_weight_conversion, or save the merged model and pass that."
            )
        self.base_name = str(self.config.get("base_model_name_or_path") or "")
        self.pinned_name = self.name if self._directory else f"{self.name}@{self.revision}"

    def download_weights(self) -> Path:
        """Return the path of the weight file. Its directory also holds the config."""
        with translate_load_errors(self.name, "weights", "adapter"):
            path = next(filter(None, map(self.get_optional_file, _ADAPTER_WEIGHT_FILES)), None)
            return path or self.get_file(_ADAPTER_WEIGHT_FILES[0])

    def compute_fingerprint(self) -> str:
        """A SHA-256 of the weights and the settings, such as `lora_alpha`, that scale and place them."""
        settings = {key: value for key, value in self.config.items() if key not in _ADAPTER_ORIGIN_KEYS}
        if isinstance(settings.get("target_modules"), list):  # peft saves a set, in an arbitrary order
            settings["target_modules"] = sorted(settings["target_modules"])
        description = json.dumps([compute_file_digest(self.download_weights()), settings], sort_keys=True)
        return hashlib.sha256(description.encode()).hexdigest()


class Checkpoint(Repository):
    """A base model and its optional `adapter`. `name` may be an adapter, whose config then names the base model."""

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, adapter: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(name, revision)
        self.adapter = None if adapter is None else LoraCheckpoint(*_split_revision(adapter))
        with translate_load_errors(self.name, "config"):
            config_file = self.pin_revision("config.json")
            is_adapter = self.is_adapter()
            if is_adapter and self.adapter is None and not (config_file and self._has_weights()):
                self.adapter = LoraCheckpoint(self.name, self.revision)
                self._open_base_model(self.adapter)
                config_file, is_adapter = self.pin_revision("config.json"), self.is_adapter()
            if is_adapter:
                raise self._create_nested_adapter_error()
            self.config_file = config_file or self.get_file("config.json")
            self.config: dict[str, Any] = json.loads(self.config_file.read_bytes())
            # Fine-tuning can add tokens or a chat template, which trainers save beside the adapter.
            has_tokenizer = self.adapter and self.adapter.get_optional_file("tokenizer_config.json")
        self.tokenizer_files: Repository = self.adapter if self.adapter and has_tokenizer else self

    def _has_weights(self) -> bool:
        return any(map(self.has_file, _WEIGHT_FILES))

    def _open_base_model(self, adapter: LoraCheckpoint) -> None:
        super().__init__(adapter.base_name, adapter.config.get("revision"))
        try:
            self.get_file("config.json")
        except Exception as error:
            raise InputError(
                f"Cannot load {adapter.base_name!r}, the base model of adapter {adapter.name!r} "
                f"({summarize_error(error)}). Pass the base model as --model, and the adapter as --adapter."
            ) from error

    def _create_nested_adapter_error(self) -> InputError:
        if not self._has_weights():
            return InputError(f"{self.name!r} is an adapter, and only one is applied. Pass a base model as --model.")
        return InputError(
            f"Model {self.name!r} has a PEFT adapter beside its weights, which may already include it. If they do, "
            f"delete {_ADAPTER_CONFIG}. If not, move the adapter's files to a directory, and pass that as --adapter."
        )

    def check_adapter_base(self) -> None:
        """Refuse an adapter whose config names another base model. Shapes cannot tell a model from its fine-tunes."""
        if self.adapter is None or not self.adapter.base_name:
            return
        base = Repository(self.adapter.base_name, None)
        if base._directory and self._directory:
            is_same = base.name == self.name or (
                Checkpoint(base.name, None).compute_base_fingerprint() == self.compute_base_fingerprint()
            )
        else:
            is_same = normalize_model_name(base.name) == normalize_model_name(self.name)
        if not is_same:
            raise InputError(
                f"Adapter {self.adapter.name!r} was trained on {base.name!r}, not on {self.name!r}. If that is a copy "
                "or a fine-tune of it, capture with --allow-other-model, or correct base_model_name_or_path in "
                f"{_ADAPTER_CONFIG}."
            )

    def check_architecture(self, get_text_setting: Callable[[str], Any]) -> None:
        """Refuse a model that is not a decoder with one residual stream."""
        class_names = self.config.get("architectures") or ()
        if self.config.get("is_encoder_decoder") or any(name.endswith("ForMaskedLM") for name in class_names):
            model_type = self.config.get("model_type")
            raise InputError(f"Model {self.name!r} is a {model_type}, not a causal language model.")
        for key in _STREAM_COUNT_KEYS:
            if (stream_count := get_text_setting(key) or 1) > 1:
                raise InputError(
                    f"Model {self.name!r} has {stream_count} parallel residual streams ({key}), and basinscope reads "
                    "one. Use a model with a single residual stream."
                )

    def get_signature(self) -> object:
        return [super().get_signature(), self.adapter and self.adapter.get_signature()]

    def compute_weights_fingerprint(self, *, download: bool = True) -> str:
        """A SHA-256 of the weight files and the adapter, the same for a download and for a local copy of it."""
        base = self.compute_base_fingerprint() if download else self._query_base_fingerprint()
        if self.adapter is None:
            return base
        return hashlib.sha256((self.adapter.compute_fingerprint() + base).encode()).hexdigest()

    def _query_base_fingerprint(self) -> str:
        """Like `compute_base_fingerprint`, with the Hub's digests for remote files. Omits missing shards."""

        def find_digest(filename: str) -> str:
            if self._find_local_file(filename) is None:
                url = hf_hub_url(self.name, filename, revision=self.revision)
                etag = get_or_compute_metadata(["etag", url], lambda: get_hf_file_metadata(url).etag)
                if re.fullmatch("[0-9a-f]{64}", etag or ""):  # a file outside Git LFS has a SHA-1, and is small
                    return etag
            return compute_file_digest(self.get_file(filename))

        with translate_load_errors(self.name, "weights"), ThreadPoolExecutor(_SHARD_THREAD_COUNT) as pool:
            filenames = sorted(set(self.list_weight_files()) - set(self.list_missing_shards()))
            return hashlib.sha256("".join(pool.map(find_digest, filenames)).encode()).hexdigest()

    def list_missing_shards(self) -> list[str]:
        """The shards that a directory's index names and the directory lacks."""
        return [name for name in self.list_weight_files() if not self.has_file(name)] if self._directory else []

    @property
    def _weight_filenames(self) -> Sequence[str]:
        explicit_filename = self.config.get("transformers_weights")
        return [explicit_filename] if explicit_filename else _WEIGHT_FILES

    def list_weight_files(self) -> list[str]:
        """Return the names of the shards, or of the only weight file, without downloading them."""
        return sorted(set(self.read_weight_map().values())) or [self._weight_filename]

    def read_weight_map(self) -> dict[str, str]:
        """Return the shard of each tensor. Empty if the checkpoint is one file."""
        filename = self._weight_filename
        return json.loads(self.get_file(filename).read_bytes())["weight_map"] if filename.endswith(".json") else {}

    @cached_property
    def _weight_filename(self) -> str:
        # The cache is searched first, so that a downloaded model needs no request.
        names = self._weight_filenames
        filename = next(chain(filter(self._find_local_file, names), filter(self.has_file, names)), None)
        if filename is None:
            raise FileNotFoundError("Found no model.safetensors or pytorch_model.bin.")
        return filename

    def find_dtype(self) -> str | None:
        """The config's dtype, or as in transformers that of the first floating-point weight. None for a pickle."""
        configs = self.config, self.config.get("text_config") or {}
        if dtype := next(filter(None, (c.get(key) for c in configs for key in ("dtype", "torch_dtype"))), None):
            return str(dtype)
        with translate_load_errors(self.name, "weights"):
            filename = self.list_weight_files()[0]
            if not filename.endswith(".safetensors"):
                return None
            if path := self._find_local_file(filename):
                with safe_open(path, "np") as file:
                    dtypes = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            else:  # this requests only the header
                tensors = parse_safetensors_file_metadata(self.name, filename, revision=self.revision).tensors
                dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        return next(filter(None, (_SAFETENSORS_DTYPES.get(dtypes[name]) for name in sorted(dtypes))), "float32")

    def get_weight_file_bytes(self) -> int:
        def get_size(filename: str) -> int:
            if path := self._find_local_file(filename):
                return path.stat().st_size
            return get_hf_file_metadata(hf_hub_url(self.name, filename, revision=self.revision)).size or 0

        with translate_load_errors(self.name, "weights"):
            return sum(map(get_size, self.list_weight_files()))

    def compute_base_fingerprint(self) -> str:
        with translate_load_errors(self.name, "weights"):
            weights_path = next(filter(None, map(self.get_optional_file, self._weight_filenames)), None)
            if weights_path is None:
                raise FileNotFoundError("Found no model.safetensors or pytorch_model.bin.")
            if weights_path.suffix != ".json":
                return hashlib.sha256(compute_file_digest(weights_path).encode()).hexdigest()
            shard_names = sorted(set(json.loads(weights_path.read_bytes())["weight_map"].values()))
            with ThreadPoolExecutor(_SHARD_THREAD_COUNT) as pool:
                digests = pool.map(lambda shard_name: compute_file_digest(self.get_file(shard_name)), shard_names)
                return hashlib.sha256("".join(digests).encode()).hexdigest()


def _split_revision(adapter: str | os.PathLike[str]) -> tuple[str | os.PathLike[str], str | None]:
    """Split `USER/REPO@REVISION`. A directory's name may contain `@`."""
    name, _, revision = os.fspath(adapter).partition("@")
    return (adapter, None) if Path(adapter).expanduser().is_dir() else (name, revision or None)


def compute_file_digest(path: Path) -> str:
    """The file's SHA-256. A large file is read at most once."""
    # The Hub's cache links to `blobs/SHA256`. With Xet, that is a link again, to a file named after another hash.
    target = path
    while target.is_symlink() and target.exists():
        target = target.parent / target.readlink()
        if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
            return target.name
    if path.stat().st_size < _MIN_CACHED_DIGEST_BYTES:
        return _compute_sha256(path)
    return get_or_compute_metadata(["sha256", get_file_signature(path)], lambda: _compute_sha256(path))


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_context_length(get_setting: Callable[[str], Any]) -> int | None:
    """Return the config's maximum sequence length, or None if it has none."""
    limit = next(filter(None, map(get_setting, ("max_position_embeddings", "n_positions", "max_seq_len"))), 0)
    return limit if limit > 0 else None
