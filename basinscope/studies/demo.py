"""`demo`: the whole workflow on a small real model. The bundled prompts are model-written and model-labelled."""

import os

import basinscope
from basinscope.core.docstrings import document_parameters
from basinscope.core.outputs import OutputDirectory
from basinscope.core.result import Result
from basinscope.core.types import Dtype
from basinscope.model import AdapterSource
from basinscope.sae import find_sae
from basinscope.studies import DEMO_MODEL
from basinscope.studies.findings import load_bundled_prompts, use_default_basins

_BASIN_KEYS = ("prompts", "layer", "basins", "noise", "ari_with_groups", "explained_by_form", "each_basin")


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
    """Capture 200 prompts on eight topics, cluster them, interpolate between them, train an SAE and write a report.

    Parameters
    ----------
    out
        The directory for the store, the SAE, the figures and the report.
    model
        A Hugging Face name or a directory.
    overwrite
        Replace a different demo's store, and outputs that were edited.

    Returns
    -------
    Result
        The rows of `inject_interpolate`, including the columns `a`, `b`, `alpha` and `text`. The summary has the
        output paths, the summary of `analyze_clusters` under `clusters`, and the basins, detours and SAE markers.

    Examples
    --------
    >>> basinscope.demo("basinscope-demo").summary["report"]
    """
    file_names = ["sae", "map.png", "flips.png", "report.html"]
    directory = OutputDirectory(out, file_names, inputs=[model], overwrite=overwrite)
    store = directory.path / "store.zarr"
    loaded_model = basinscope.load_model(
        model, revision=revision, adapter=adapter, device=device, dtype=dtype, trust_remote_code=trust_remote_code
    )
    prompts, tokens = load_bundled_prompts("topics"), ["last", "mean"]
    basinscope.capture_prompts(prompts, loaded_model, store, tokens=tokens, overwrite=overwrite, progress=progress)
    clusters, basins = basinscope.analyze_clusters(store, overwrite=overwrite), basinscope.analyze_basins(store)
    detours = basinscope.analyze_detours(store, by="cluster")
    flips = basinscope.inject_interpolate(store, by="cluster", model=loaded_model, progress=progress)
    with directory.reserve_path("sae") as sae_path:  # small enough to train in seconds
        training = basinscope.sae_train(store, sae_path, features=256, k=8, steps=200, device=device, overwrite=True)
    basinscope.sae_encode(store, sae_path, device=device, overwrite=True)
    atlas = basinscope.sae_atlas(store, sae=find_sae(sae_path).fingerprint)
    summary: dict[str, object] = {"model": loaded_model.name, "store": str(store)}
    for name, result in ("map", clusters), ("flips", flips):
        with directory.reserve_path(f"{name}.png") as path:
            result.plot(path)
        summary[name] = str(path)
    report = basinscope.write_report(store, directory.path / "report.html", by="cluster", progress=progress)
    summary |= {
        "report": report.summary["out"],
        "clusters": {key: value for key, value in clusters.summary.items() if key != "notes"},
        **{key: basins.summary[key] for key in _BASIN_KEYS},
        "detours": detours.rows.drop(columns=["layer", "route"]).to_dict("records"),
        "each_pair": flips.summary["each_pair"],
        "sae": training.summary["out"],
        "sae_explained_variance": training.summary["explained_variance"],
        "markers": _list_best_markers(atlas),
        "replay_error": flips.summary["replay_error"],
    }
    return Result(flips.method, flips.rows, summary, flips.parameters, source=flips.source)


def _list_best_markers(atlas: Result) -> list[dict[str, object]]:
    top_prompts = atlas.rows.set_index("feature")["top_prompts"]
    return [
        {"kind": f"{prefix}{group['name']}", "feature": feature, "strongest prompt": top_prompts[feature][0]}
        for key, prefix in (("each_group", ""), ("each_basin", "basin "))
        for group in atlas.summary.get(key, ())
        for feature in group["best_markers"][:1]
    ]
