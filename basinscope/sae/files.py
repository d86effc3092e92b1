"""Finds an SAE's files, and checks its compatibility with a model without loading weights."""

import hashlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open

from basinscope.core.directories import get_cache_directory
from basinscope.core.errors import InputError, format_choices
from basinscope.core.hub import format_model_name, normalize_model_name
from basinscope.core.layers import EMBED, Layer, Site, find_hook_site, parse_hook_name
from basinscope.model import require_model_extra
from basinscope.model.checkpoint import compute_file_digest, translate_load_errors
from basinscope.model.metadata_cache import (
    get_directory_signature,
    get_file_signature,
    get_library_versions,
    get_or_compute_metadata,
    read_metadata,
    write_metadata,
)
from basinscope.sae.converters import CONVERTERS, SPARSIFY_WEIGHTS, ConvertedSae

if TYPE_CHECKING:
    from basinscope.sae.encoder import SaeEncoder
    from basinscope.store.schema.tokens import TokenTable

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_GEMMA_CONFIG, GEMMA_WEIGHTS = "config.json", "params.safetensors"
_SCALER_CONFIG = "activation_scaler.json"
# sae-lens applies these at inference. Its other modes scale the input only in training.
_APPLIED_NORMALIZATIONS = ("none", "constant_norm_rescale", "layer_norm")
# By what follows the block's name in a hook name such as Gemma Scope 2's.
_MODULE_SITES: dict[str, Site] = {
    "": "resid",
    ".output": "resid",
    ".post_feedforward_layernorm.output": "mlp",
    ".self_attn.o_proj.input": "heads",
}
_POST_NORM_MODELS = re.compile(r"(gemma|olmo)-?[2-9](?!b)", re.IGNORECASE)
# Their first block reads more than the token embedding: they add a position embedding, or normalize.
_POSITION_EMBEDDING_MODELS = re.compile(r"gpt-?2|gpt-neo(?!x)|\bopt-|bloom|tiny-?stories", re.IGNORECASE)
# The keys of `model_from_pretrained_kwargs`. These TransformerLens options change only the values of the heads,
_HEAD_OPTIONS = ("fold_value_biases", "refactor_factored_attn_matrices")
# and these change no site by more than rounding, except for the centering that `is_centered` reproduces.
_NEUTRAL_OPTIONS = (
    *("center_writing_weights", "center_unembed", "fold_ln", "default_prepend_bos", "default_padding_side", "n_ctx"),
    *("dtype", "torch_dtype", "device", "device_map", "n_devices", "move_to_device", "low_cpu_mem_usage"),
    *("attn_implementation", "first_n_layers", "trust_remote_code", "cache_dir", "local_files_only", "token"),
)
# These formats do not record whether training prepended BOS, and sae-lens's loaders always say that it did.
_LOADERS_WITHOUT_BOS = ("dictionary_learning_1", "qwen_scope", "sparsify")
# The text of a BOS token: none if the tokenizer added it, and otherwise such as <|endoftext|> or [CLS].
_BOS_TEXT = re.compile(r"|<.+>|\[.+\]")


class SaeFiles:
    """An SAE's directory, in any supported format, or a `release:id`. Once cached, only `load` imports torch."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        local_path = Path(name).expanduser()
        is_local = bool(str(name)) and local_path.is_dir()
        self.source = str(local_path.resolve() if is_local else name)
        """An absolute path or a `release:id`, which is independent of the working directory."""
        self.name = local_path.resolve().name if is_local else str(name)
        with self._translate_errors("files"):
            directory, release_metadata = (local_path.resolve(), {}) if is_local else _find_release(self.name)
            self._weights_path = _find_weights(directory)
            self._config, shape = _read_config_and_shape(self._weights_path)
            key = ["sae config", self._config, get_library_versions(["sae-lens"])]
            config = get_or_compute_metadata(key, lambda: _apply_config_defaults(self._config))
            self._check_settings(directory, config)
            self.architecture: str = config["architecture"]
            self.features, self.width = int(config["d_sae"]), int(config["d_in"])
        self._metadata: dict[str, Any] = (config.get("metadata") or {}) | release_metadata
        self.neuronpedia_id: str | None = self._metadata.get("neuronpedia_id")
        self.model_fingerprint: str | None = self._metadata.get("model_fingerprint")
        """Only `sae train` records the weights that an SAE was trained on."""
        if self.architecture == "temporal" or "transcoder" in self.architecture:
            raise InputError(f"{self.name!r} is a {self.architecture}. Use an SAE of single residual vectors.")
        if shape != [self.features, self.width]:
            raise InputError(
                f"The weights of SAE {self.name!r} do not have the shape in its config. Download it again."
            )
        self.layer, self.site = self._resolve_hook()
        self._model_options: dict[str, Any] = self._metadata.get("model_from_pretrained_kwargs") or {}
        self.is_centered = self.site != "heads" and bool(self._model_options.get("center_writing_weights"))
        if self.site == "heads" and (option := next(filter(self._model_options.get, _HEAD_OPTIONS), None)):
            raise InputError(
                f"SAE {self.name!r} was trained on the heads of a model that TransformerLens changed with {option}, "
                "so its inputs differ from the stored ones. Use another SAE, or fit one with sae train --site heads."
            )

    @cached_property
    def fingerprint(self) -> str:
        settings = {key: value for key, value in self._config.items() if key not in ("device", "dtype", "metadata")}
        description = json.dumps([compute_file_digest(self._weights_path), self.is_centered, settings], sort_keys=True)
        return hashlib.sha256(description.encode()).hexdigest()

    def has_name_collision(self, name: str, layer: Layer, fingerprint: str) -> bool:
        """Whether the arguments identify a different SAE with the same name and layer, as after retraining."""
        return (name, layer) == (self.name, self.layer) and fingerprint != self.fingerprint

    def load(self, device: str) -> SaeEncoder:
        with require_model_extra():
            from sae_lens import SAE

            from basinscope.sae.encoder import SaeEncoder
        converter = {} if self._weights_path.name == WEIGHTS else {"converter": self._convert_weights}
        with self._translate_errors("weights"):
            module = SAE.load_from_disk(self._weights_path.parent, device, "float32", **converter)
        return SaeEncoder(module, is_centered=self.is_centered)

    def require_compatible(self, width: int, model: dict[str, Any], *, allow_other_model: bool) -> None:
        """`model` is a provenance. That of imported vectors names no model, so only their width is checked."""
        if self.width != width:
            raise InputError(
                f"SAE {self.name!r} reads vectors of width {self.width}, and these have width {width}. "
                "Use an SAE of this model."
            )
        if "blocks" in model and self.layer != EMBED and int(self.layer) >= model["blocks"]:
            raise InputError(
                f"SAE {self.name!r} reads layer {self.layer}, and the model has layers 0-{model['blocks'] - 1}. "
                "Use an SAE of this model."
            )
        trained_on, model_name = self._metadata.get("model_name"), model.get("model")
        is_module_output = self._weights_path.name == SPARSIFY_WEIGHTS and self.site != "resid"
        if is_module_output and _POST_NORM_MODELS.search(f"{trained_on} {normalize_model_name(model_name or '')}"):
            raise InputError(
                f"SAE {self.name!r} reads a module's output before the normalization that this model applies to it, "
                f"and --site {self.site} is after it. Use an SAE of the residual stream."
            )
        reads_token_embedding = self._metadata.get("hook_name") == "hook_embed"
        if reads_token_embedding and _POSITION_EMBEDDING_MODELS.search(normalize_model_name(trained_on or "")):
            raise InputError(
                f"SAE {self.name!r} reads the token embedding alone, and layer embed of {trained_on} is the input of "
                "its first block, which differs. Use an SAE of blocks.0.hook_resid_pre."
            )
        other_options = {
            key: value
            for key, value in self._model_options.items()
            if key not in (*_NEUTRAL_OPTIONS, *_HEAD_OPTIONS)
            and not (value is None or value is False or (key == "revision" and value in ("main", model.get(key))))
        }
        if other_options and not allow_other_model:
            raise InputError(
                f"SAE {self.name!r} was trained on a model that was loaded with {other_options!r:.120}, which can "
                "change its activations. If this is that model, pass --allow-other-model."
            )
        has_same_weights = self.model_fingerprint and self.model_fingerprint == model.get("fingerprint")
        if (
            trained_on
            and model_name
            and (model.get("adapter") or normalize_model_name(trained_on) != normalize_model_name(model_name))
            and not (has_same_weights or allow_other_model)
        ):
            raise InputError(
                f"SAE {self.name!r} was trained on {trained_on}, not on {format_model_name(model)}. If that is a "
                "copy or a fine-tune of it, pass --allow-other-model."
            )

    def require_bos(self, tokens: TokenTable, options: Mapping[str, Any]) -> None:
        """Refuse prompts without BOS, if the SAE was trained with it. `options` are those of their capture."""
        has_setting = self._weights_path.name not in CONVERTERS
        if not (has_setting and self._metadata.get("prepend_bos")) or options.get("chat"):
            return  # a chat template decides the first token
        _, rows = np.unique(tokens.ids[tokens.offsets[:-1]], return_index=True)
        if not all(_BOS_TEXT.fullmatch(tokens.get_token_texts(row)[0]) for row in rows):
            raise InputError(
                f"SAE {self.name!r} was trained on text that starts with BOS (prepend_bos), and this tokenizer adds "
                "none. Capture with --bos."
            )

    def _check_settings(self, directory: Path, config: dict[str, Any]) -> None:
        """Refuse the settings that sae-lens would silently ignore. `config` has its defaults applied."""
        scaler_path, normalization = directory / _SCALER_CONFIG, config.get("normalize_activations") or "none"
        scaler = json.loads(scaler_path.read_bytes()) if scaler_path.is_file() else {}
        if scaler.get("scaling_factor") is not None or scaler.get("has_whitening"):
            raise InputError(
                f"SAE {self.name!r} is a training checkpoint, whose input scaling in {_SCALER_CONFIG} is not in its "
                "weights. Use the final SAE, or call fold_activation_norm_scaling_factor and save_inference_model."
            )
        if normalization not in _APPLIED_NORMALIZATIONS:
            raise InputError(
                f"SAE {self.name!r} sets normalize_activations to {normalization!r}, and does not give the scale. "
                f'If its weights include the scale, set that key to "none" in {directory / CONFIG}.'
            )
        activation = self._config.get("activation_fn_str") or self._config.get("activation_fn") or "relu"
        if activation not in ("relu", config["architecture"].removeprefix("abs")):
            raise InputError(
                f"SAE {self.name!r} has the activation function {activation!r}, which sae-lens would not apply. Use "
                "an SAE with relu, or with topk and a k in activation_fn_kwargs."
            )

    def _resolve_hook(self) -> tuple[Layer, Site]:
        hook = str(self._metadata.get("hook_name") or "")
        if (head := self._metadata.get("hook_head_index")) is not None:
            raise InputError(f"SAE {self.name!r} reads only head {head}. Use an SAE of all heads, or of another site.")
        if hook == "hook_embed":
            return EMBED, "resid"
        if site := find_hook_site(hook):
            return parse_hook_name(hook), site
        match = re.fullmatch(r"(?:\w+\.)*(?:layers|h)\.(\d+)(.*)", hook)  # a module's name in transformers
        if match and match[2] in _MODULE_SITES:
            return int(match[1]), _MODULE_SITES[match[2]]
        if not hook:
            raise InputError(
                f"SAE {self.name!r} does not specify which layer it reads. In its {CONFIG}, set hook_name "
                "under metadata, such as blocks.8.hook_resid_post."
            )
        raise InputError(f"SAE {self.name!r} reads {hook}. Use one of the sites resid, attn, mlp or heads.")

    def _convert_weights(self, _: Any, device: str, cfg_overrides: Any) -> ConvertedSae:
        from safetensors.torch import load_file

        if convert := CONVERTERS.get(self._weights_path.name):
            return convert(self._weights_path, device)
        tensors = load_file(self._weights_path, device)
        return {**self._config, "device": device}, {
            name.replace("w_", "W_"): tensor for name, tensor in tensors.items()
        }

    @contextmanager
    def _translate_errors(self, component: str) -> Iterator[None]:
        with translate_load_errors(self.name, component, "SAE"), warnings.catch_warnings():
            # Each of those options is reproduced or refused here.
            warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
            yield


def _find_weights(directory: Path) -> Path:
    """The weight file, whose name identifies the format."""
    filenames = WEIGHTS, GEMMA_WEIGHTS, *CONVERTERS
    if path := next((directory / name for name in filenames if (directory / name).is_file()), None):
        return path
    raise FileNotFoundError(f"The directory has none of {', '.join(filenames)}.")


def _read_config_and_shape(weights_path: Path) -> tuple[dict[str, Any], list[int]]:
    """Return the config in sae-lens's format, and the shape of `W_dec`."""
    directory = weights_path.parent
    if convert := CONVERTERS.get(weights_path.name):

        def convert_and_describe() -> tuple[dict[str, Any], list[int]]:
            config, tensors = convert(weights_path, "cpu")
            return config, list(tensors["W_dec"].shape)

        # sparsify saves the model's name in the parent directory's config.json.
        files = [*get_directory_signature(directory), *map(get_file_signature, directory.parent.glob("config.json"))]
        return get_or_compute_metadata(
            ["converted sae", files, get_library_versions(["sae-lens"])], convert_and_describe
        )
    is_gemma_scope = weights_path.name == GEMMA_WEIGHTS
    config = _read_gemma_config(directory) if is_gemma_scope else json.loads((directory / CONFIG).read_bytes())
    with safe_open(weights_path, "np") as tensors:
        return config, tensors.get_slice("w_dec" if is_gemma_scope else "W_dec").get_shape()


def _read_gemma_config(directory: Path) -> dict[str, Any]:
    """Convert a Gemma Scope 2 config as sae-lens does. Its own converter reads only from the Hub."""
    config = json.loads((directory / _GEMMA_CONFIG).read_bytes())
    if config["architecture"] != "jump_relu":
        raise ValueError(f"Its architecture is {config['architecture']}, not jump_relu.")
    with safe_open(directory / GEMMA_WEIGHTS, "np") as tensors:
        width, features = tensors.get_slice("w_enc").get_shape()
    return {
        "architecture": "jumprelu",
        "d_in": width,
        "d_sae": features,
        "dtype": "float32",
        "apply_b_dec_to_input": False,
        "model_name": config["model_name"],
        "hook_name": config["hf_hook_point_in"],
    }


def _apply_config_defaults(config: dict[str, Any]) -> dict[str, Any]:
    with require_model_extra():
        from sae_lens.loading.pretrained_sae_loaders import handle_config_defaulting
    return handle_config_defaulting(dict(config))


def _find_release(name: str) -> tuple[Path, dict[str, Any]]:
    """Return the cached result of `_download_release`, if its files are unchanged."""
    key = ["sae release metadata", name, get_library_versions(["sae-lens"])]
    entry = read_metadata(key)
    if entry and entry["files"] == get_directory_signature(Path(entry["directory"])):
        return Path(entry["directory"]), entry["metadata"]
    directory, metadata = _download_release(name)
    files = get_directory_signature(directory)
    write_metadata(key, {"directory": str(directory), "files": files, "metadata": metadata})
    return directory, metadata


def _download_release(name: str) -> tuple[Path, dict[str, Any]]:
    """Return a local directory with the SAE's files, and the metadata that replaces theirs."""
    release, colon, sae_id = name.partition(":")
    if not colon:
        raise InputError(f"There is no SAE directory at {name!r}. Pass a directory, or a sae-lens release:id.")
    with require_model_extra():
        from sae_lens import SAE
        from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
    release_info = get_pretrained_saes_directory().get(release)
    if release_info and sae_id not in release_info.saes_map:
        similar_ids = get_close_matches(sae_id, release_info.saes_map, cutoff=0)
        raise InputError(
            f"Release {release!r} has no SAE {sae_id!r}. The nearest ids are {format_choices(similar_ids)}."
        )
    metadata: dict[str, Any] = {}
    if release_info and (neuronpedia_id := release_info.neuronpedia_id.get(sae_id)):
        metadata["neuronpedia_id"] = neuronpedia_id
    if release_info and release_info.conversion_func in _LOADERS_WITHOUT_BOS:
        metadata["prepend_bos"] = False
    if release_info and release_info.conversion_func == "gemma_3":
        with suppress(EntryNotFoundError):  # sae-lens infers a config that a directory lacks
            for filename in _GEMMA_CONFIG, GEMMA_WEIGHTS:
                path = hf_hub_download(release_info.repo_id, f"{release_info.saes_map[sae_id]}/{filename}")
            return Path(path).parent, metadata
    directory = get_cache_directory() / "saes" / hashlib.sha256(name.encode()).hexdigest()[:32]
    if not directory.is_dir():
        module = SAE.from_pretrained(release, sae_id)
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            module.save_model(Path(temporary_directory) / "sae")
            (Path(temporary_directory) / "sae").rename(directory)
    return directory, metadata
