"""`study fold`: Karli Joy's experiments on the steering coefficient that flips a prediction, with added controls."""

import os
from functools import partial

import pandas as pd

import basinscope
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, format_choices, require_at_least
from basinscope.core.hub import format_model_name
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import Dtype
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts, resolve_token_ids
from basinscope.model import AdapterSource, ModelSource
from basinscope.prompts.table import PromptSource, read_prompts
from basinscope.store.opening import open_store
from basinscope.studies import GPT2
from basinscope.studies.findings import Findings, load_bundled_prompts, use_default_basins
from basinscope.studies.fold import mechanisms, thresholds
from basinscope.studies.fold.context import DIRECTION_ROLES, FoldStudy

FOLD_STUDY = Method(
    "fold",
    title="The fold study's verdicts",
    description="Each verdict follows from its stated rule.",
    report_order=20,
    command="study fold --model MODEL --prompts FILE --out DIR",
)

_LARGE, _SMALL = DIRECTION_ROLES["8+8"], DIRECTION_ROLES["4+4"]
# Each experiment's name, its function, and the roles that it requires.
_EXPERIMENTS = [
    ("dose", thresholds.run_dose, [*_LARGE, "probe"]),
    ("logit-gap", thresholds.run_logit_gap, [*_SMALL, "probe"]),
    ("random", thresholds.run_random, [*_LARGE, "probe"]),
    ("swap", mechanisms.run_swap, [*_LARGE, "probe"]),
    ("context", thresholds.run_context, [*_LARGE, "context"]),
    ("asymmetry", thresholds.run_asymmetry, [*_SMALL, "create", "destroy"]),
    ("asymmetry", thresholds.run_both_signs, [*_LARGE, "probe"]),
    ("depth", thresholds.run_depth, [*_SMALL, "probe"]),
    ("depth", thresholds.run_depth_controls, [*_LARGE, "probe"]),
    ("distance", thresholds.run_distance, [*_LARGE, "probe"]),
    ("damping", mechanisms.run_damping, [*DIRECTION_ROLES["comma"], "comma-probe"]),
    ("heads", mechanisms.run_heads, [*_LARGE, "context"]),
    ("components", mechanisms.run_components, [*_LARGE, "probe"]),
    ("independence", mechanisms.run_independence, [*_SMALL, *DIRECTION_ROLES["bat"]]),
    ("dominance", mechanisms.run_dominance, [*_SMALL, "probe"]),
    ("split-brain", mechanisms.run_split_brain, [*_SMALL, "split-brain"]),
    ("inception", mechanisms.run_inception, [*_SMALL, "story", "probe"]),
    ("exponent", thresholds.run_exponent, [*_SMALL, "probe"]),
]
_ROLES = list(dict.fromkeys(role for _, _, roles in _EXPERIMENTS for role in roles))


@document_parameters
@use_default_basins
def study_fold(
    out: str | os.PathLike[str],
    *,
    model: ModelSource = GPT2,
    prompts: PromptSource | None = None,
    text_column: str | None = None,
    metric: MetricChoice | None = None,
    target: TokenTexts = None,
    against: TokenTexts = None,
    line: float | None = None,
    draws: int = 40,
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
    """Run the fold study on a model, and test each of its claims. Repeating the call resumes it.

    Parameters
    ----------
    out
        The directory for the store, tables, figures and report.
    model
        A Hugging Face name, a directory, or the result of `load_model`.
    prompts
        A file, URL or DataFrame with each prompt's role in the column `group`. None selects the bundled prompts.
    metric
        A function of the next token's logits other than `"kl"`, by name or as a callable. None selects `"logit-diff"`
        if `against` is given, `"prob"` if only `target` is given, and otherwise `"digits"`.
    line
        The metric threshold. None selects 0 for a difference of logits, and otherwise 0.5, or half of the probe
        prompt's baseline if that is at most 0.6.
    draws
        The number of bootstrap resamples per interval. 0 also disables the slower controls.
    figures
        Write each experiment's figure, and the report.
    overwrite
        Replace a different run's store, and outputs that were edited.
    dtype
        The dtype of the weights. `"auto"` selects float32 if the model then fits on the device.

    Returns
    -------
    Result
        One row per measurement, with the columns `experiment`, `quantity`, `published`, `measured`, `low`, `high`,
        `control` and `status`. The rows of claims also have `claim`, `verdict` and `rule`.

    Examples
    --------
    >>> basinscope.study_fold("fold", model="openai-community/gpt2").rows.dropna(subset="verdict")
    """
    require_at_least("--draws", draws, 0)
    require_at_least("--seed", seed, 0)
    findings = Findings(out, inputs=[prompts, model, adapter], overwrite=overwrite, figures=figures, progress=progress)
    table = _read_prompts_with_roles(prompts, text_column)
    spec = MetricSpec(metric or (None if target else "digits"), target, against)
    if spec.name == "kl":
        raise InputError("--metric kl does not measure one interpretation of a prompt. Use digits, prob or logit-diff.")
    roles = set(table["group"])
    runnable = [(name, experiment) for name, experiment, required in _EXPERIMENTS if roles.issuperset(required)]
    if not runnable:
        raise InputError(
            f"No experiment can run on the groups {format_choices(sorted(roles))}. Include at least structural, "
            "numerical and probe."
        )
    if isinstance(model, str | os.PathLike):
        load = partial(
            basinscope.load_model,
            model,
            revision=revision,
            adapter=adapter,
            device=device,
            trust_remote_code=trust_remote_code,
        )
        model = load(dtype="float32" if dtype == "auto" else dtype)  # bfloat16 rounds a small intervention to zero
        if dtype == "auto" and not model.fits_on_device:
            model = load(dtype=dtype)
    resolve_token_ids(model, spec.parameters["target"])  # the study counts these tokens, so check before the capture
    path = findings.directory.path / "store.zarr"
    basinscope.capture_prompts(
        table, model, path, tokens="last", text_column="text", overwrite=overwrite, progress=progress
    )

    study = FoldStudy(open_store(path), model, findings, spec, line, draws, seed)
    for name, experiment in runnable:
        findings.run_experiment(name, partial(experiment, study))
    skipped = sorted({name for name, _, _ in _EXPERIMENTS} - {name for name, _ in runnable})
    if missing_roles := [role for role in _ROLES if role not in roles]:
        findings.notes.append(f"Skipped the experiments that require the roles {format_choices(missing_roles, 20)}.")
    if unknown_roles := sorted(roles - set(_ROLES)):
        findings.notes.append(f"No experiment uses the groups {format_choices(unknown_roles)}.")
    model_name = format_model_name({"model": model.name, "adapter": model.adapter})
    summary = {"model": model_name, "dtype": model.dtype, "metric": spec.name, "line": study.metric_threshold}
    summary |= {"skipped": skipped, "prompts": "bundled, model-written" if prompts is None else "given"}
    return findings.finalize(FOLD_STUDY, study.store, summary, {**spec.parameters, "draws": draws, "seed": seed})


def _read_prompts_with_roles(prompts: PromptSource | None, text_column: str | None) -> pd.DataFrame:
    table = read_prompts(load_bundled_prompts("fold") if prompts is None else prompts, text_column=text_column).table
    if "group" not in table:
        raise InputError(f"The prompts need a column named group, with each one's role: {format_choices(_ROLES, 20)}.")
    return table.assign(group=table["group"].str.strip().str.casefold().str.replace(r"[\s_]+", "-", regex=True))
