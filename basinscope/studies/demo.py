"""`demo`: the whole workflow on a small real model. The bundled prompts are model-written and model-labelled."""

import os

import pandas as pd

import basinscope
from basinscope.core.docstrings import document_parameters
from basinscope.core.outputs import OutputDirectory
from basinscope.core.result import Result
from basinscope.core.types import Dtype
from basinscope.model import AdapterSource
from basinscope.sae import find_sae
from basinscope.studies import DEMO_MODEL
from basinscope.studies.findings import load_bundled_prompts, use_default_basins

_STEERED_TOPICS = ("cooking", "astronomy", "law")
_STEERED_PROMPT = "Yesterday I spent the whole afternoon"
_RELATIVE_ALPHA = 0.4
"""With the default model, 0.2 often leaves the topic unchanged, and 0.6 breaks the grammar."""


@document_parameters
@use_default_basins
def demo(
    out: str | os.PathLike[str] = "basinscope-demo",
    *,
    model: str | os.PathLike[str] = DEMO_MODEL,
    revision: str | None = None,
    adapter: AdapterSource | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Capture 200 prompts on eight topics, read the topics in words, steer toward them and write a report.

    Parameters
    ----------
    out
        The directory for the store, the SAE, the map and the report.
    model
        A Hugging Face name or a directory.
    overwrite
        Replace a different demo's store, and outputs that were edited.

    Returns
    -------
    Result
        The rows of `inject_generate`, including the columns `prompt` and `text`, with the `topic` that each was
        steered toward. The summary has the output paths, the summary of `analyze_clusters` under `clusters`, each
        topic's lens tokens under `words`, and its best SAE feature under `features`.

    Examples
    --------
    >>> basinscope.demo("basinscope-demo").summary["report"]
    """
    directory = OutputDirectory(out, ["sae", "map.png", "report.html"], inputs=[model], overwrite=overwrite)
    store = directory.path / "store.zarr"
    loaded_model = basinscope.load_model(
        model, revision=revision, adapter=adapter, device=device, dtype=dtype, trust_remote_code=trust_remote_code
    )
    prompts, layer = load_bundled_prompts("topics"), loaded_model.block_count // 3
    layers, tokens = [layer // 2, layer], ["last", "mean", "all"]
    basinscope.capture_prompts(
        prompts, loaded_model, store, layer=layers, tokens=tokens, overwrite=overwrite, progress=progress
    )
    clusters = basinscope.analyze_clusters(store, overwrite=overwrite)
    with directory.reserve_path("map.png") as map_path:
        clusters.plot(map_path)
    lens = basinscope.inject_lens(
        store, by="group", method="jacobian", layer=layer, tokens="mean", top=8, model=loaded_model, progress=progress
    )

    with directory.reserve_path("sae") as sae_path:  # small enough to train in seconds
        training = basinscope.sae_train(
            store, sae_path, layer=layer, tokens="all", features=128, k=4, steps=200, device=device, overwrite=True
        )
    basinscope.sae_encode(store, sae_path, tokens="all", device=device, overwrite=True)
    atlas = basinscope.sae_atlas(store, sae=find_sae(sae_path).fingerprint, by="group", tokens="all")
    features = atlas.rows.dropna(subset="separates").drop_duplicates("separates").rename(columns={"separates": "topic"})

    tables = []
    for topic in _STEERED_TOPICS:
        conditions = f"group={topic}", f"group!={topic}"
        basinscope.analyze_direction(store, *conditions, name=topic, layer=layer, tokens="mean", overwrite=overwrite)
        generation = basinscope.inject_generate(
            store,
            _STEERED_PROMPT,
            direction=topic,
            layer=layer,
            alpha=_RELATIVE_ALPHA,
            relative=True,
            max_new_tokens=16,
            model=loaded_model,
        )
        tables.append(generation.rows.assign(topic=[topic if alpha else None for alpha in generation.rows["alpha"]]))
    rows = pd.concat(tables).drop_duplicates("topic").sort_values("alpha", kind="stable", ignore_index=True)

    report = basinscope.write_report(store, directory.path / "report.html", by="cluster", progress=progress)
    summary = {
        "model": loaded_model.name,
        "store": str(store),
        "map": str(map_path),
        "report": report.summary["out"],
        "prompts": len(prompts),
        "layer": layer,
        "clusters": {key: value for key, value in clusters.summary.items() if key != "notes"},
        "words": lens.rows.groupby("id")["token"].agg(list).to_dict(),
        "sae": training.summary["out"],
        "sae_explained_variance": training.summary["explained_variance"],
        "features": features[["topic", "feature", "auc", "top_tokens", "contexts"]].to_dict("records"),
        "replay_error": generation.summary["replay_error"],
    }
    return Result(generation.method, rows, summary, generation.parameters, source=generation.source)
