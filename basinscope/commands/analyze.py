"""The `analyze` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict, Unpack

from typer import Argument, Option

import basinscope
from basinscope.commands.groups import analyze_group
from basinscope.commands.options import (
    AllLayers,
    ByColumn,
    DatasetOptions,
    Directions,
    GroupColumn,
    GroupedDatasetOptions,
    KeepOutliers,
    OneLayer,
    Pairs,
    RowOptions,
    Seed,
    StoredSae,
    StoredSite,
    Where,
)
from basinscope.commands.registration import register_command
from basinscope.core.layers import Site
from basinscope.core.types import ClusteringMethod, FullSpace, Projection, Space, VectorSpace

if TYPE_CHECKING:
    from basinscope import Result, Store

ScoreDirection = Annotated[str | None, Option(metavar="NAME|FILE", help="Add scores along this direction.")]
FullSpaceOption = Annotated[FullSpace | None, Option(help="Residuals, SAE codes, or a transform.", show_default="raw")]
VectorSpaceOption = Annotated[VectorSpace | None, Option(help="Residuals, or a transform of them.", show_default="raw")]
SpaceOption = Annotated[
    Space | None,
    Option(help="Residuals, SAE codes, a transform or a projection. --sae selects codes.", show_default="raw"),
]


class _SpaceOptions(DatasetOptions, total=False):
    layer: OneLayer
    sae: StoredSae


class _GroupedSpaceOptions(_SpaceOptions, GroupedDatasetOptions, total=False):
    by: ByColumn


class _LayerScanOptions(DatasetOptions, total=False):
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also score this column's groups.", show_default="group")]
    sae: StoredSae
    progress: bool


class _ClusteringOptions(_SpaceOptions, total=False):
    name: Annotated[str | None, Option(metavar="COLUMN", help="Also save the labels as this column.")]
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a column that no analysis wrote.")]
    progress: bool


class _TrajectoryOptions(TypedDict, total=False):
    space: VectorSpaceOption
    layer: OneLayer
    where: Where
    keep_outliers: KeepOutliers
    seed: Seed


class _DiffOptions(TypedDict, total=False):
    site: StoredSite
    where: Where
    keep_outliers: KeepOutliers
    seed: Seed
    progress: bool


class _ComparisonOptions(GroupedDatasetOptions, total=False):
    space: VectorSpaceOption
    layer: OneLayer
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The labels that the probe predicts.", show_default="group")
    ]
    other_layer: Annotated[str | None, Option(help="OTHER's layer.", show_default="at the same relative depth")]
    other_tokens: Annotated[str | None, Option(help="OTHER's token choice.", show_default="that of --tokens")]
    other_site: Annotated[Site | None, Option(help="OTHER's site.", show_default="that of --site")]
    other_eps: Annotated[float | None, Option(help="OTHER's --eps.", show_default="its last analyze basins")]
    other_min_samples: Annotated[int | None, Option(help="OTHER's --min-samples.")]
    other_method: Annotated[ClusteringMethod | None, Option(help="OTHER's --method.")]
    other_basin_sample: Annotated[
        tuple[int, int] | None, Option(metavar="MAX_POINTS SEED", help="OTHER's --basin-sample.")
    ]


class _ClusterDatasetOptions(DatasetOptions, total=False):
    tokens: Annotated[str | None, Option(help="The stored token choice to use.", show_default="mean")]
    progress: bool


_RemovedColumn = Annotated[str | None, Option(metavar="COLUMN", help="Regress this column out of the vectors.")]
_FoldColumn = Annotated[
    str | None,
    Option(metavar="COLUMN", help="Keep prompts with the same value in one fold. Default: pairs of similar texts."),
]


@register_command(analyze_group, example="analyze clusters run.zarr --plot map.png", cluster=True, table=False)
def clusters(
    store: Store,
    name: Annotated[str, Option(metavar="COLUMN", help="The column that receives the labels.")] = "cluster",
    resolution: Annotated[
        float | None, Option(help="A higher one gives more clusters.", show_default="chosen from the data")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Compare the clusters with this column.", show_default="group")
    ] = None,
    layer: Annotated[
        str | None, Option(help="3, 3,5,8, 0-11 or all.", show_default="the one nearest 1/5 of the depth")
    ] = None,
    space: Annotated[FullSpace, Option(help="The space in which neighbors are found.")] = "whitened",
    sae: StoredSae = None,
    draws: Annotated[
        int, Option(help="Null datasets to draw for p_null, and subsamples for stability. 0 disables both.")
    ] = 10,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a captured or annotated column --name.")] = False,
    remove: _RemovedColumn = None,
    **options: Unpack[_ClusterDatasetOptions],
) -> Result:
    """Group the prompts by what they are about. Saves the labels as a column."""
    return basinscope.analyze_clusters(
        store,
        name=name,
        resolution=resolution,
        by=by,
        layer=layer,
        space=space,
        sae=sae,
        draws=draws,
        remove=remove,
        overwrite=overwrite,
        **options,
    )


@register_command(analyze_group, example="analyze layers run.zarr --plot layers.png", cluster=True)
def layers(
    store: Store,
    layer: AllLayers = "all",
    k: Annotated[int | None, Option(help="The number of clusters.", show_default="the best of 2 to 10")] = None,
    shuffles: Annotated[int, Option(help="Label permutations for p_shuffle, which noise passes too.")] = 0,
    draws: Annotated[int, Option(help="Gaussian null datasets to draw for p_null. 0 disables it.")] = 39,
    space: FullSpaceOption = None,
    **options: Unpack[_LayerScanOptions],
) -> Result:
    """Score how well the prompts cluster at each layer."""
    return basinscope.analyze_layers(store, layer=layer, k=k, shuffles=shuffles, draws=draws, space=space, **options)


@register_command(
    analyze_group, example="analyze project run.zarr --space umap --plot map.png", cluster=True, table=False
)
def project(
    store: Store,
    space: Annotated[Projection, Option(help="The projection. UMAP's layout is cached.")] = "pca",
    sae: Annotated[str | None, Option(help="Project this SAE's stored codes, not the residuals.")] = None,
    by: ByColumn = None,
    layer: OneLayer = None,
    remove: _RemovedColumn = None,
    **options: Unpack[GroupedDatasetOptions],
) -> Result:
    """Project the prompts to two dimensions."""
    return basinscope.analyze_project(store, space=space, sae=sae, by=by, layer=layer, remove=remove, **options)


@register_command(
    analyze_group,
    example="analyze basins run.zarr --plot map.png --csv basins.csv",
    cluster=True,
    table=False,
    hidden=["eps_scan"],
)
def basins(
    store: Store,
    draws: Annotated[int, Option(help="Subsamples of the prompts to draw for stability. 0 disables it.")] = 10,
    eps: Annotated[float | None, Option(help="DBSCAN's radius.", show_default="chosen from the data")] = None,
    min_samples: Annotated[int, Option(help="The number of prompts within --eps of a core point.")] = 5,
    method: Annotated[ClusteringMethod, Option(help="HDBSCAN handles unequal densities.")] = "dbscan",
    space: SpaceOption = None,
    **options: Unpack[_ClusteringOptions],
) -> Result:
    """Find basins without labels. Later commands on these vectors use them."""
    return basinscope.analyze_basins(
        store, draws=draws, eps=eps, min_samples=min_samples, method=method, space=space, **options
    )


@register_command(analyze_group, example="analyze centroids run.zarr --by group", cluster=True)
def centroids(
    store: Store, direction: ScoreDirection = None, space: SpaceOption = None, **options: Unpack[_GroupedSpaceOptions]
) -> Result:
    """List each basin's size, radius and most central prompts."""
    return basinscope.analyze_centroids(store, direction=direction, space=space, **options)


@register_command(
    analyze_group, example="analyze detours run.zarr --pair fact-0 story-0", cluster=True, hidden=["layer", "geodesic"]
)
def detours(
    store: Store,
    pairs: Pairs = None,
    k: Annotated[int, Option(help="Neighbors per prompt in the graph.")] = 8,
    draws: Annotated[int, Option(help="Prompts to draw, whose detours are the control. 0 disables it.")] = 50,
    graphml: Annotated[Path | None, Option(metavar="FILE", help="Write the neighbor graph as GraphML.")] = None,
    space: SpaceOption = None,
    **options: Unpack[_GroupedSpaceOptions],
) -> Result:
    """Compare geodesic distances with Euclidean distances.

    Without --pair, it selects pairs between and within the largest basins.
    """
    return basinscope.analyze_detours(store, pairs, k=k, draws=draws, graphml=graphml, space=space, **options)


@register_command(analyze_group, example="analyze voids run.zarr --by group", cluster=True)
def voids(store: Store, space: FullSpaceOption = None, **options: Unpack[_GroupedSpaceOptions]) -> Result:
    """Test for a density minimum between basins or groups."""
    return basinscope.analyze_voids(store, space=space, **options)


@register_command(analyze_group, example="analyze local run.zarr --plot local.png", cluster=True, table=False)
def local(
    store: Store,
    k: Annotated[int | None, Option(help="Neighbors per prompt.", show_default="20")] = None,
    draws: Annotated[int, Option(help="Gaussian null datasets to draw as the control. 0 disables it.")] = 3,
    space: FullSpaceOption = None,
    **options: Unpack[_SpaceOptions],
) -> Result:
    """Estimate the dimension and the curvature around each prompt."""
    return basinscope.analyze_local(store, k=k, draws=draws, space=space, **options)


@register_command(
    analyze_group,
    example="analyze direction run.zarr --name doubt --toward group=uncertain --away group=fact",
    cluster=True,
)
def direction(
    store: Store,
    toward: Annotated[list[str], Option(metavar="COLUMN=VALUE", help="The group it points to. Repeatable.")],
    away: Annotated[list[str], Option(metavar="COLUMN=VALUE", help="The group it points away from. Repeatable.")],
    name: Annotated[str | None, Option(help="Save it under this name, for every stored layer.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different direction of this name.")] = False,
    group_by: _FoldColumn = None,
    space: FullSpaceOption = None,
    sae: StoredSae = None,
    layer: OneLayer = None,
    remove: _RemovedColumn = None,
    **options: Unpack[RowOptions],
) -> Result:
    """Save the direction between two groups. Scores each prompt along it."""
    return basinscope.analyze_direction(
        store,
        toward,
        away,
        name=name,
        overwrite=overwrite,
        group_by=group_by,
        space=space,
        sae=sae,
        layer=layer,
        remove=remove,
        **options,
    )


@register_command(analyze_group, example="analyze cosines run.zarr --direction doubt --direction theirs.npy")
def cosines(store: Store, directions: Directions = None, layer: AllLayers = "all") -> Result:
    """Compute the cosine similarity of each pair of directions."""
    return basinscope.analyze_cosines(store, directions, layer=layer)


@register_command(analyze_group, example="analyze trajectories run.zarr --direction doubt", table=False)
def trajectories(
    store: Store,
    direction: ScoreDirection = None,
    by: GroupColumn = None,
    draws: Annotated[int, Option(help="Random directions to draw as the control. 0 disables it.")] = 999,
    **options: Unpack[_TrajectoryOptions],
) -> Result:
    """Measure the velocity and curvature of decoded states. capture --generate stores them."""
    return basinscope.analyze_trajectories(store, direction=direction, by=by, draws=draws, **options)


@register_command(analyze_group, example="analyze compare run.zarr other.zarr", cluster=True)
def compare(
    store: Store,
    other: Annotated[str, Argument(metavar="OTHER", help="Another model's store of the same prompts.")],
    draws: Annotated[int, Option(help="Random pairings of the prompts to draw for p-values. 0 disables them.")] = 99,
    **options: Unpack[_ComparisonOptions],
) -> Result:
    """Compare two models' representations of the same prompts."""
    return basinscope.analyze_compare(store, other, draws=draws, **options)


@register_command(analyze_group, example="analyze diff base.zarr tuned.zarr --name tuning --plot diff.png", table=False)
def diff(
    store: Store,
    other: Annotated[str, Argument(metavar="OTHER", help="The fine-tuned model's store of the same prompts.")],
    name: Annotated[str | None, Option(help="Save the mean difference as a direction of STORE.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different direction of that name.")] = False,
    layer: AllLayers = "all",
    tokens: Annotated[str | None, Option(help="The stored token choice to use.", show_default="mean")] = None,
    **options: Unpack[_DiffOptions],
) -> Result:
    """Find what a fine-tune changed. Subtracts the vectors of STORE, the base model's, from those of OTHER."""
    return basinscope.analyze_diff(store, other, name=name, overwrite=overwrite, layer=layer, tokens=tokens, **options)


@register_command(
    analyze_group,
    example="analyze probe run.zarr --by truth --train dataset=cities --test-by dataset --plot probe.png",
    hidden=["accuracy_se", "r2_se", "text_margin_se"],
)
def probe(
    store: Store,
    by: Annotated[str, Option(metavar="COLUMN", help="The column to predict.")],
    progress: bool,
    task: Annotated[
        Literal["classification", "regression"], Option(help="regression predicts the column's numbers.")
    ] = "classification",
    train: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUE", help="Fit only on these prompts. Repeatable.")
    ] = None,
    test_by: Annotated[str | None, Option(metavar="COLUMN", help="Score each value of this column separately.")] = None,
    train_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Fit one probe for each value, for a transfer matrix.")
    ] = None,
    group_by: _FoldColumn = None,
    per_head: Annotated[bool, Option("--per-head", help="Fit one probe for each head of --site heads.")] = False,
    name: Annotated[str | None, Option(help="Save the probe. One of two classes is also a direction.")] = None,
    toward: Annotated[
        str | None, Option(metavar="CLASS", help="The class that it points to.", show_default="the later when sorted")
    ] = None,
    calibrate: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=VALUE", help="Hold these prompts out, and set the saved threshold from their negatives."
        ),
    ] = None,
    fpr: Annotated[float | None, Option(help="The threshold's false-positive rate.", show_default="0.01")] = None,
    predictions: Annotated[
        str | None, Option(metavar="COLUMN", help="Save the held-out predictions, and list the likely wrong labels.")
    ] = None,
    remove: _RemovedColumn = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different probe, or your own column.")] = False,
    layer: AllLayers = "all",
    space: Annotated[
        Literal["raw", "codes"] | None, Option(help="Residuals, or SAE codes.", show_default="raw")
    ] = None,
    sae: StoredSae = None,
    **options: Unpack[DatasetOptions],
) -> Result:
    """Find where a column is readable. Fits a cross-validated linear model at each layer."""
    return basinscope.analyze_probe(
        store,
        by,
        task=task,
        train=train,
        train_by=train_by,
        test_by=test_by,
        group_by=group_by,
        per_head=per_head,
        name=name,
        toward=toward,
        calibrate=calibrate,
        fpr=fpr,
        predictions=predictions,
        remove=remove,
        overwrite=overwrite,
        layer=layer,
        space=space,
        sae=sae,
        progress=progress,
        **options,
    )


@register_command(analyze_group, example="analyze score new.zarr --using monitor --from run.zarr --plot scores.png")
def score(
    store: Store,
    using: Annotated[
        str, Option(metavar="NAME|FILE", help="A probe, a direction, a column of clusters, or an exported file.")
    ],
    from_store: Annotated[
        str | None, Option("--from", metavar="STORE", help="The store in which it is saved.", show_default="STORE")
    ] = None,
    name: Annotated[str | None, Option(metavar="COLUMN", help="Save the scores as this column.")] = None,
    pool: Annotated[Literal["max"] | None, Option(help="Give each prompt its highest token's score.")] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The true labels.", show_default="the probe's column")
    ] = None,
    layer: Annotated[str | None, Option(help="3, 3,5,8, 0-11 or all.", show_default="the fit's")] = None,
    tokens: Annotated[
        str | None, Option(help="The stored token choice. all scores each.", show_default="the fit's")
    ] = None,
    site: Annotated[Site | None, Option(help="The stored site to use.", show_default="the fit's")] = None,
    where: Where = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a captured or annotated column --name.")] = False,
) -> Result:
    """Apply a saved probe, direction or clustering to a store. Scores its prompts or tokens."""
    return basinscope.analyze_score(
        store,
        using,
        from_store=from_store,
        name=name,
        pool=pool,
        by=by,
        layer=layer,
        tokens=tokens,
        site=site,
        where=where,
        overwrite=overwrite,
    )


@register_command(analyze_group, example="analyze nearest run.zarr --id fact-0 --k 5", cluster=True)
def nearest(
    store: Store,
    id: Annotated[list[str], Option("--id", help="The query prompt's id. Repeatable.")],
    k: Annotated[int, Option("--k", help="The number of neighbors.")] = 10,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Show this column of each neighbor.", show_default="group")
    ] = None,
    layer: OneLayer = None,
    space: Annotated[FullSpace | None, Option(help="The space of the distances.", show_default="raw")] = None,
    sae: StoredSae = None,
    remove: _RemovedColumn = None,
    **options: Unpack[DatasetOptions],
) -> Result:
    """List a prompt's nearest neighbors. --where restricts the neighbors, not the query."""
    return basinscope.analyze_nearest(
        store, id, k=k, by=by, layer=layer, space=space, sae=sae, remove=remove, **options
    )
