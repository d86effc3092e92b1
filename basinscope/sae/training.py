"""`sae train`: a TopK SAE from a store's vectors, saved in sae-lens's format."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from basinscope.core import limits
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, OutputConflictError, format_choices, require_at_least
from basinscope.core.layers import LayerChoice, Site, get_hook_name
from basinscope.core.outputs import check_output_paths, open_output
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.model import require_model_extra
from basinscope.prompts.selection import RowCondition, select_rows
from basinscope.sae import find_sae
from basinscope.sae.encoding import MEAN_TOKENS_ERROR
from basinscope.sae.reconstruction import measure_reconstruction
from basinscope.store.conversions import build_point_table
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.outliers import MAX_NORM_RATIO, compute_norms, flag_outliers
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import is_mean_choice
from basinscope.store.writing.copying import strip_local_paths

_MIN_PROMPTS = 20
_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_PROMPTS = 2_000
_MAX_TRAINING_VALUES = 1 << 29
_EXPANSION_FACTOR = 4
_BYTES_PER_WEIGHT = 40  # both matrices, their gradients, Adam's two moments and working copies


@document_parameters
def sae_train(
    store: StoreLike,
    out: str | os.PathLike[str],
    *,
    layer: LayerChoice | None = None,
    features: int | None = None,
    k: int = 32,
    steps: int = 400,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    seed: int = 0,
    device: str = "auto",
    keep_outliers: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Train a TopK SAE on 90% of a store's distinct prompts, and measure its reconstruction of the rest.

    Parameters
    ----------
    out
        The output directory, which gets the SAE in sae-lens's format.
    layer
        One layer. None selects the layer nearest two thirds of the depth.
    features
        The number of features. None selects 4 times the width.
    k
        The number of active features per vector.
    steps
        The number of training steps, of 256 vectors each.
    tokens
        The stored token choice, which cannot be a mean. None selects `"last"`.
    overwrite
        Replace an SAE at `out`.

    Returns
    -------
    Result
        One row for the held-out prompts and one for as many training prompts, with the columns `layer`, `prompts`,
        `explained_variance`, `cosine`, `relative_error`, `active_features` and `poor`. `arrays["held_out"]` has the
        held-out row indices.

    Examples
    --------
    >>> basinscope.sae_train("run.zarr", "my-sae", layer=8, features=512, steps=100).rows
    """
    reader, output_directory = open_store(store), Path(out).expanduser()
    check_output_paths({"--out": out}, [reader])
    key = reader.resolve_activation_key(layer, tokens, site)
    width = reader.get_width(key.site)
    features = _EXPANSION_FACTOR * width if features is None else features
    require_at_least("--steps", steps, 1)
    require_at_least("--k", k, 1)
    require_at_least("--features", features, k)
    require_at_least("--seed", seed, 0)
    if is_mean_choice(key.tokens):
        raise InputError(MEAN_TOKENS_ERROR)
    limits.require_memory(_BYTES_PER_WEIGHT * features * width, "Training", "Lower --features")
    rng = np.random.default_rng(seed)
    held_out_rows, training_rows = _split_rows(reader, key, where, rng)
    all_rows = np.r_[held_out_rows, training_rows]
    is_default = reader.get_default_rows(key, all_rows)
    is_included = (
        is_default
        if keep_outliers
        else ~flag_outliers(reader, key, all_rows, compute_norms(reader.read_rows(key, all_rows)))
    )
    held_out_mask, training_mask = np.split(is_included, [len(reader.get_default_rows(key, held_out_rows))])
    if not held_out_mask.any():
        raise InputError("Every held-out prompt is a norm outlier. Add prompts, or pass another --seed.")
    vectors = reader.read_rows(key, training_rows)[training_mask]
    if not np.ptp(vectors, axis=0).any():
        raise InputError(f"All vectors at layer {key.layer} are equal. Choose another layer or other prompts.")

    with require_model_extra():
        from basinscope.model.devices import choose_device
        from basinscope.sae.files import CONFIG, GEMMA_WEIGHTS, WEIGHTS
        from basinscope.sae.trainer import train_top_k
    device = choose_device(device)
    if (output_directory / GEMMA_WEIGHTS).exists():
        raise InputError(
            f"{output_directory} holds a Gemma Scope SAE, which is never overwritten. Choose another --out."
        )
    _check_sae_directory(output_directory / CONFIG, output_directory / WEIGHTS, overwrite)
    provenance = strip_local_paths(reader.provenance)
    metadata = {"hook_name": get_hook_name(key.layer, key.site), "model_name": provenance.get("model")}
    metadata["model_fingerprint"] = provenance.get("fingerprint")
    settings = {"features": features, "k": k, "steps": steps}
    with tempfile.TemporaryDirectory() as temp_name, track_progress("Training", steps, progress) as callback:
        train_top_k(
            vectors, Path(temp_name), rng=rng, device=device, metadata=metadata, progress_callback=callback, **settings
        )
        for name in WEIGHTS, CONFIG:
            with (Path(temp_name) / name).open("rb") as source, open_output(output_directory / name) as target:
                shutil.copyfileobj(source, target)

    sae, rows, notes = find_sae(output_directory).load(device), [], []
    for split_name, prompts, mask in (
        ("held out", held_out_rows, held_out_mask),
        ("trained on", training_rows[: len(held_out_rows)], training_mask),
    ):
        codes, row_metrics = sae.encode(reader.read_rows(key, prompts))
        metrics = measure_reconstruction(reader, key, prompts, mask[: len(row_metrics)], False, codes, row_metrics)
        rows.append({"layer": key.layer, "prompts": split_name, **metrics.model_dump()})
    held_out_variance, training_variance = (row["explained_variance"] or 0 for row in rows)
    if training_variance - held_out_variance > 0.15:
        notes.append("The SAE overfits: its explained variance is much lower on held-out prompts. Add prompts.")
    point_ids = build_point_table(reader, key, all_rows)["id"]
    outlier_ids = point_ids[is_default & ~is_included].sort_index(kind="stable").tolist()
    if outlier_ids:
        notes.append(
            f"Left out {len(outlier_ids):,} vector(s) with a norm over {MAX_NORM_RATIO} times the median: "
            f"{format_choices(outlier_ids)}. --keep-outliers includes them."
        )
    summary: dict[str, object] = {
        "out": str(out),
        "layer": key.layer,
        "tokens": key.tokens,
        **key.site_parameters,
        **settings,
        "vectors": len(vectors),
        "outliers": outlier_ids,
        "held_out_prompts": len(held_out_rows),
        "explained_variance": rows[0]["explained_variance"],
        "notes": notes,
    }
    arrays = {"held_out": np.sort(held_out_rows)}
    return Result("train", pd.DataFrame(rows), summary, {**settings, "seed": seed}, arrays)


def _split_rows(
    store: StoreReader, key: ActivationKey, where: RowCondition | None, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the held-out rows, and as many training rows as fit in memory. Duplicate texts are dropped."""
    rows = select_rows(store.prompts.iloc[: store.get_readable_prompts(key)], where)
    if store.manifest.token_count:
        rows = rows[~pd.Series(store.tokens.text[rows]).duplicated()]
    if len(rows) < _MIN_PROMPTS:
        raise InputError(f"Training needs at least {_MIN_PROMPTS} distinct prompts, not {len(rows)}. Add prompts.")
    rows = rng.permutation(rows)
    vector_counts = store.tokens.lengths[rows] if key.tokens == "all" else np.ones(len(rows))
    width = store.get_width(key.site)
    rows = rows[: max(_MIN_PROMPTS, int((vector_counts.cumsum() * width <= _MAX_TRAINING_VALUES).sum()))]
    return np.split(rows, [min(_MAX_HELD_OUT_PROMPTS, round(_HELD_OUT_FRACTION * len(rows)))])


def _check_sae_directory(config_path: Path, weights_path: Path, overwrite: bool) -> None:
    directory = config_path.parent
    if any(path.is_file() for path in config_path.parents):
        raise InputError(f"{directory} cannot be a directory, since its path includes a file. Choose another --out.")
    if (directory / "zarr.json").exists():
        raise OutputConflictError(f"{directory} is a store. Choose another --out.")
    if config_path.exists() and not weights_path.exists():
        raise OutputConflictError(
            f"{config_path} is not part of an SAE, so it is never replaced. Choose another --out."
        )
    if weights_path.exists() and not overwrite:
        raise InputError(f"{directory} already holds an SAE. Choose another --out, or pass --overwrite.")
