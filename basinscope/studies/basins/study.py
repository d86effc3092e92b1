"""`study basins`: AICoevolution's experiments on the basins of a model's activations, with statistical controls."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

import basinscope
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.hub import format_model_name
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import Dtype
from basinscope.model import AdapterSource, ModelSource
from basinscope.prompts.selection import RowCondition, select_rows
from basinscope.prompts.table import PromptSource, read_prompts
from basinscope.sae.encoding import SaeNames
from basinscope.store.opening import open_store
from basinscope.store.schema.token_choices import is_mean_choice, parse_token_choice
from basinscope.studies import DEMO_MODEL, GPT2
from basinscope.studies.basins import dynamics, geometry, paths, transfer
from basinscope.studies.basins.context import BasinStudy
from basinscope.studies.findings import Findings, load_bundled_prompts, use_default_basins

BASIN_STUDY = Method(
    "basin-study",
    title="The basin study's verdicts",
    description="Published values are for Gemma 3 27B. Each verdict follows from its stated rule.",
    report_order=10,
    command="study basins --model MODEL --prompts FILE --out DIR",
)

_MIN_PROMPTS = 10
_EXPERIMENTS = {
    "compass": geometry.run_compass,
    "layers": geometry.run_layers,
    "atlas": geometry.run_atlas,
    "basins": geometry.run_basins,
    "detours": geometry.run_detours,
    "local": geometry.run_local,
    "interpolation": dynamics.run_interpolation,
    "trajectories": dynamics.run_trajectories,
    "attractors": dynamics.run_attractors,
    "ablation": dynamics.run_ablation,
    "walls": dynamics.run_walls,
    "boundary": dynamics.run_boundary,
    "sharpness": paths.run_sharpness,
    "geodesic": paths.run_geodesic,
    "alignment": dynamics.run_alignment,
    "compare": transfer.run_compare,
    "control": transfer.run_control,
}


@document_parameters
@use_default_basins
def study_basins(
    out: str | os.PathLike[str],
    *,
    model: ModelSource = DEMO_MODEL,
    prompts: PromptSource | None = None,
    toward: RowCondition | None = None,
    away: RowCondition | None = None,
    other_model: ModelSource | None = None,
    layer: LayerChoice | None = None,
    tokens: str = "last",
    text_column: str | None = None,
    template: str | None = None,
    chat: bool = False,
    system: str | None = None,
    prefill: str | None = None,
    chat_options: Mapping[str, Any] | None = None,
    truncate: bool = False,
    generate: int = 40,
    sae: SaeNames | None = None,
    allow_other_model: bool = False,
    seed: int = 0,
    figures: bool = True,
    overwrite: bool = False,
    revision: str | None = None,
    adapter: AdapterSource | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    progress: bool = False,
) -> Result:
    """Run the basin study on a model, and test each of its claims. Repeating the call resumes it.

    Parameters
    ----------
    out
        The directory for the stores, tables, figures and report.
    model
        A Hugging Face name, a directory, or the result of `load_model`.
    prompts
        A file, URL or DataFrame of prompts, or a list of files. None selects the bundled prompts.
    toward
        Row filters for the group that the compass direction points to. None selects `"group=compass"`.
    away
        Row filters for its control group. None selects `"group=control"`.
    other_model
        The model to compare with. None selects GPT-2, or SmolLM2 if `model` is a GPT-2.
    layer
        The layers to capture. None captures all. The study uses the one nearest two thirds of the depth.
    tokens
        The token to capture: `"last"`, `"-N"` or `"last-user"`.
    generate
        The number of decoding steps for trajectories and attractors.
    sae
        One SAE or a list of them. None trains two.
    figures
        Write each experiment's figure, and the report.
    overwrite
        Replace a different run's stores, and outputs that were edited.

    Returns
    -------
    Result
        One row per measurement, with the columns `experiment`, `quantity`, `published`, `measured`, `low`, `high`,
        `control` and `status`. The rows of claims also have `claim`, `verdict` and `rule`.

    Examples
    --------
    >>> basinscope.study_basins("basins", model="openai-community/gpt2").rows.dropna(subset="verdict")
    """
    require_at_least("--generate", generate, 2)
    require_at_least("--seed", seed, 0)
    if (tokens := parse_token_choice(tokens)) == "all" or is_mean_choice(tokens):
        raise InputError(f"The study injects single tokens, not --tokens {tokens}. Use last, -N or last-user.")
    if bool(toward) != bool(away):
        raise InputError("The compass direction requires two groups. Pass both --toward and --away.")
    findings = Findings(
        out, inputs=[prompts, model, adapter, other_model, sae], overwrite=overwrite, figures=figures, progress=progress
    )
    source = pd.concat(map(load_bundled_prompts, ("prompts", "compass"))) if prompts is None else prompts
    table = read_prompts(source, text_column=text_column, template=template, chat=chat).table
    if len(table) < _MIN_PROMPTS:
        raise InputError(f"The study needs at least {_MIN_PROMPTS} prompts, and there are {len(table)}. Add prompts.")
    if not toward and {"compass", "control"} <= set(table.get("group", ())):
        toward, away = "group=compass", "group=control"
    if toward and (overlap := set(select_rows(table, toward)) & set(select_rows(table, away))):
        raise InputError(f"Prompt {table['id'][min(overlap)]!r} matches both --toward and --away. Use disjoint groups.")

    load_model = partial(basinscope.load_model, device=device, dtype=dtype)
    owns_model = isinstance(model, str | os.PathLike)
    if isinstance(model, str | os.PathLike):
        model = load_model(
            model,
            revision=revision,
            adapter=adapter,
            trust_remote_code=trust_remote_code,
            allow_other_model=allow_other_model,
        )
    if other_model is None:  # `trust_remote_code` never applies to a default model
        other_model = load_model(DEMO_MODEL if model.config.model_type == "gpt2" else GPT2)
    elif isinstance(other_model, str | os.PathLike):
        other_model = load_model(other_model, trust_remote_code=trust_remote_code)

    formatting: dict[str, Any] = {"chat": chat, "system": system, "prefill": prefill, "chat_options": chat_options}
    capture_options: dict[str, Any] = {"truncate": truncate, "overwrite": overwrite, "progress": progress}
    path = findings.directory.path / "store.zarr"
    options = {"layer": layer, "tokens": tokens, "text_column": text_column, "template": template, **formatting}
    capture = partial(basinscope.capture_prompts, source, model, path, **options, **capture_options)
    capture_result = capture(sae=sae, allow_other_model=allow_other_model)
    if not capture_result.summary["prompts_run"]:  # on resume, only the notes about the prompts apply
        capture_result = capture(dry_run=True)
    findings.notes += capture_result.summary["notes"]
    study = BasinStudy(
        findings,
        open_store(path),
        model,
        other_model,
        owns_model,
        toward,
        away,
        [sae] if isinstance(sae, str | os.PathLike) else sae or [],
        allow_other_model,
        formatting,
        capture_options,
        generate,
        seed,
    )
    for name, experiment in _EXPERIMENTS.items():
        findings.run_experiment(name, partial(experiment, study))
    name, other_name = (format_model_name({"model": m.name, "adapter": m.adapter}) for m in (model, other_model))
    summary = {"model": name, "other_model": other_name, "layer": study.layer, "prompts": len(table)}
    summary["published_for"] = "Gemma 3 27B, on the study's own prompts"
    parameters = {"toward": toward, "away": away, "generate": generate, "seed": seed}
    return findings.finalize(BASIN_STUDY, open_store(path), summary, parameters)
