"""`capture`: run prompts through a model, and stream its activations into a store."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from basinscope import __version__
from basinscope.capture.compatibility import find_conflicts
from basinscope.capture.heads import get_head_shape
from basinscope.capture.planning import ArraySelection, CaptureInput, CapturePlan, plan_capture
from basinscope.capture.reading import compute_windows
from basinscope.capture.scheduling import estimate_token_count, group_windows
from basinscope.capture.workers import CaptureModel, LoadOptions, ModelSpec
from basinscope.core.cluster import current_cluster
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import BasinscopeError, InputError
from basinscope.core.hook_point import parse_site
from basinscope.core.layers import LayerChoice, Site, format_layers
from basinscope.core.outputs import check_output_paths
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.core.types import Dtype
from basinscope.model import AdapterSource, ModelSource
from basinscope.model.formatting import PromptFormat
from basinscope.prompts.fields import uses_legacy_rendering
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.subsets import select_prompts
from basinscope.prompts.table import PromptSource, read_prompts
from basinscope.sae.encoding import MEAN_TOKENS_ERROR, SaeNames, encode_all, find_saes, plan_encoding, remove_codes
from basinscope.store.opening import open_store
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import CodeSet
from basinscope.store.schema.token_choices import is_mean_choice, parse_token_choice
from basinscope.store.writing.output_store import lock_output_directory
from basinscope.store.writing.write_plan import Job, WritePlan
from basinscope.store.writing.writer import WindowRequest

if TYPE_CHECKING:
    from basinscope.model.loading import Model
    from basinscope.sae.files import SaeFiles


@document_parameters
def capture_prompts(
    prompts: PromptSource,
    model: ModelSource,
    out: str | os.PathLike[str] | None = None,
    *,
    layer: LayerChoice | None = None,
    tokens: str | Sequence[str] | None = None,
    site: Site | Sequence[Site] | None = None,
    text_column: str | None = None,
    template: str | None = None,
    chat: bool = False,
    system: str | None = None,
    prefill: str | None = None,
    chat_options: Mapping[str, Any] | None = None,
    bos: bool = False,
    each_turn: bool = False,
    where: RowCondition | None = None,
    sample: int | None = None,
    seed: int = 0,
    measure: str | Sequence[str] | None = None,
    target_column: str | None = None,
    generate: int | None = None,
    generate_layer: LayerChoice | None = None,
    sae: SaeNames | None = None,
    allow_other_model: bool = False,
    truncate: bool = False,
    append: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    revision: str | None = None,
    adapter: AdapterSource | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    progress: bool = False,
) -> Result:
    """Store a model's activations for some prompts. Calling it again resumes or repairs the store.

    Parameters
    ----------
    prompts
        A file or URL, a list of them, a DataFrame or a Hugging Face `Dataset`.
    model
        A Hugging Face name, a directory, or the result of `load_model`.
    out
        The store's directory. Only a dry run without `append` may omit it.
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list. None selects all, or with `append` the stored layers.
    tokens
        `"last"`, an offset from the end such as `"-2"`, `"last-user"`, `"mean"`, `"all"`, or a list of these.
        `"response"` is the mean over the final assistant message or the prefill, and `"generated"` the mean over the
        steps of `generate`. `"span:COLUMN"` is the mean over the tokens of that column's text within the prompt, and
        `"span-end:COLUMN"` the last of them. A final `:first` or `:last` selects one of several occurrences.
        None selects `"last"` and `"mean"`, but adds no token choice to a store
        that is resumed, repaired or appended to.
    site
        `"resid"` for the residual stream, `"attn"` or `"mlp"` for what each adds to it, `"heads"` for the input of the
        attention's output projection, or a list of these. None selects `"resid"`, or with `append` the stored sites.
    bos
        Start each prompt with BOS, where the tokenizer or the chat template adds none.
    each_turn
        With `chat`, store a row for each user message of a conversation, with the messages up to it. The columns
        `conversation` and `turn` hold the conversation's id and the turn's number, from 1.
    sample
        Keep this number of prompts, drawn with `seed` from those that `where` selects. With `each_turn`, it counts
        conversations.
    measure
        `"loss"`, `"entropy"` or both. The column `loss` is the mean negative log-probability of the prompt's tokens
        after the first, in nats. The columns `entropy` and `top_token` describe the next token.
    target_column
        The column with each prompt's answer. `target_logprob` is then the whole answer's log-probability, and
        `target_correct` says whether greedy decoding gives it. It gets a leading space if that is likelier.
    generate
        Decode this number of greedy steps, and store their text and states.
    generate_layer
        The layers whose states `generate` stores. None selects the captured layers.
    sae
        An SAE's directory or sae-lens `release:id`, or a list of them. Their layers and codes are stored too.
    append
        Add prompts, layers, sites, token choices, measures or decoding to the store at `out`.
    overwrite
        Replace a different store at `out`.
    dry_run
        Only report token counts and disk usage. It needs neither torch nor the weights.

    Returns
    -------
    Result
        No rows. The summary has `model`, `dtype`, `prompts`, `tokens`, `longest_prompt`, `empty_rows`, `truncated`,
        `width`, `layers`, `sites`, `token_choices`, `generated`, `notes` and any `measures`. A capture adds `store`,
        `device`, `plan`, `prompts_run`, `seconds` and, with `sae`, `codes`. A dry run adds `dry_run` and
        `estimated_bytes`.

    Examples
    --------
    >>> basinscope.capture_prompts("prompts.csv", "openai-community/gpt2", "run.zarr", layer="4,8")
    """
    check_output_paths({"--out": out}, [prompts, model, sae, adapter])
    formatting = PromptFormat(chat, system, prefill, dict(chat_options or {}), truncate, bos)
    choices = list(dict.fromkeys(map(parse_token_choice, [tokens] if isinstance(tokens, str) else tokens or ())))
    sites = list(dict.fromkeys(map(parse_site, [site] if isinstance(site, str) else site or ())))
    measures = [measure] if isinstance(measure, str) else list(measure or ())
    selection = ArraySelection(layer, choices, generate, generate_layer, append, sites, measures, target_column)
    loading = LoadOptions(revision, device, dtype, trust_remote_code, adapter, allow_other_model)
    options = _CaptureOptions(model, loading, selection, sae, out, overwrite, progress)
    _validate_options(options, formatting, dry_run)
    if each_turn and not chat:
        raise InputError("--each-turn splits conversations. Add --chat.")
    is_legacy = not overwrite and _has_legacy_store(out)
    table = read_prompts(prompts, text_column=text_column, template=template, chat=chat, is_legacy=is_legacy)
    table = select_prompts(table, each_turn=each_turn, where=where, sample=sample, seed=seed)
    source = CaptureInput(table, formatting, template, text_column)
    return _estimate_capture(source, options) if dry_run else _capture_to_store(source, options)


@dataclass(frozen=True)
class _CaptureOptions:
    """The options of `capture_prompts` other than the prompts and their formatting."""

    model: ModelSource
    loading: LoadOptions
    selection: ArraySelection
    sae: SaeNames | None
    out: str | os.PathLike[str] | None
    overwrite: bool
    progress: bool


def _validate_options(options: _CaptureOptions, formatting: PromptFormat, dry_run: bool) -> None:
    selection, choices = options.selection, options.selection.token_choices
    if "all" in choices and selection.layer is None:
        raise InputError("--tokens all stores every token, which is large. Choose layers with --layer.")
    if options.sae and choices and all(map(is_mean_choice, choices)):
        raise InputError(MEAN_TOKENS_ERROR)
    if not formatting.chat and (chat_choices := [choice for choice in choices if choice in ("last-user", "response")]):
        raise InputError(f"--tokens {chat_choices[0]} needs --chat.")
    if options.loading.adapter is not None and not isinstance(options.model, str | os.PathLike):
        raise InputError("The model is already loaded, so --adapter cannot be applied. Pass it to load_model.")
    if selection.append and options.overwrite:
        raise InputError("--append adds to a store and --overwrite replaces it. Pass one of them.")
    if options.out is None and (selection.append or not dry_run):
        raise InputError("An output directory is required. Pass --out.")


def _has_legacy_store(out: str | os.PathLike[str] | None) -> bool:
    """Whether the capture continues a store that keeps an earlier release's rendering."""
    if out is not None and Path(out).expanduser().is_dir():
        with suppress(BasinscopeError):  # the directory holds no store to continue
            return uses_legacy_rendering(open_store(out, allow_partial=True).provenance)
    return False


def _estimate_capture(source: CaptureInput, options: _CaptureOptions) -> Result:
    from basinscope.model.metadata import ModelMetadata

    model, loading, selection, out = options.model, options.loading, options.selection, options.out
    metadata = (
        ModelMetadata(
            model, loading.revision, loading.device, loading.dtype, loading.adapter, loading.allow_other_model
        )
        if isinstance(model, str | os.PathLike)
        else model
    )
    existing = open_store(str(out), allow_partial=True) if selection.append else None
    if out is not None and not (selection.append or options.overwrite) and Path(out).expanduser().is_dir():
        with suppress(BasinscopeError):  # the directory holds no store to resume
            selection = _select_for_resume(selection, open_store(out, allow_partial=True))
    plan = plan_capture(source, selection, metadata, existing)
    if options.sae:
        plan.notes.append("A dry run reads no SAE, so it counts neither codes nor a layer that one adds.")
    return _build_result(plan, {"dry_run": True, "estimated_bytes": plan.estimated_bytes})


def _capture_to_store(source: CaptureInput, options: _CaptureOptions) -> Result:
    out, append, overwrite = str(options.out), options.selection.append, options.overwrite
    with lock_output_directory(out, overwrite=overwrite) as output:
        model = CaptureModel.open(options.model, options.loading)
        saes = find_saes(options.sae)
        for files in saes:
            _require_compatible_sae(files, model, options.loading.allow_other_model)
        if output.existing is not None and not overwrite:
            model.local.check_adapter_merge(output.existing.provenance)
        selection = replace(options.selection, sae_inputs=[(files.layer, files.site) for files in saes])
        plan = _plan_for_store(source, selection, model, output.existing, overwrite)
        manifest = plan.layout.manifest
        for files in saes:
            files.require_bos(plan.tokens, manifest.options)
        device_type = manifest.provenance["device"]  # `prepare` restores an existing store's first provenance
        write_plan = output.prepare(plan.layout, is_append=append)
        replaced_codes = [] if append else _find_replaced_codes(manifest.codes, saes, out, overwrite)
        jobs = plan_encoding(manifest.activation_keys, manifest.codes, saes, (), overwrite=overwrite)
        write_plan.require_disk_space(plan.get_bytes_per_row)
        details: dict[str, Any] = {"store": out, "device": device_type}
        details |= _run_capture(write_plan, plan, model.local, model.spec, device_type, options.progress)
        store = output.open_finished_store()
        if jobs:
            if model.local is not options.model:
                model.local.unload()
            device = options.loading.device if current_cluster.get() else model.local.device
            encoded = encode_all(store, jobs, device, options.progress)
            details["codes"] = encoded.rows.to_dict("records")
            plan.notes += encoded.summary["notes"] + remove_codes(store, replaced_codes)
        plan.notes += output.describe_outdated()
    return _build_result(plan, details)


def _require_compatible_sae(files: SaeFiles, model: CaptureModel, allow_other_model: bool) -> None:
    local = model.local
    identity = {"model": local.name, "revision": local.revision, "adapter": local.adapter, "blocks": local.block_count}
    # The model's weights are downloaded for this check only if the SAE records their fingerprint.
    identity["fingerprint"] = files.model_fingerprint and model.get_provenance()["fingerprint"]
    heads = get_head_shape(local.get_setting, local.width) if files.site == "heads" else None
    width = heads.count * heads.width if heads else local.width
    files.require_compatible(width, identity, allow_other_model=allow_other_model)


def _plan_for_store(
    source: CaptureInput, selection: ArraySelection, model: CaptureModel, existing: StoreReader | None, overwrite: bool
) -> CapturePlan:
    """Return a plan with the model's provenance, and with its conflicts with `existing`."""

    def create_plan(selection: ArraySelection) -> CapturePlan:
        plan, provenance = plan_capture(source, selection, model.local, existing), model.get_provenance()
        provenance["versions"]["basinscope"] = __version__
        plan.layout.manifest.provenance = {"source": "capture", **provenance}
        if existing is not None:
            plan.layout.conflicts += find_conflicts(existing, plan.tokens, model.local)
        return plan

    plan = create_plan(resume_selection := _select_for_resume(selection, existing))
    may_replace = overwrite and resume_selection is not selection
    if may_replace and existing is not None and plan.layout.find_differences(existing.manifest, is_append=False):
        return create_plan(selection)  # a new store replaces the old one, so the defaults apply
    return plan


def _select_for_resume(selection: ArraySelection, existing: StoreReader | None) -> ArraySelection:
    """A store with only `last`, the default up to release 0.2, resumes without gaining `mean`."""
    if existing is not None and not selection.token_choices and existing.manifest.token_choices == ["last"]:
        return replace(selection, token_choices=["last"])
    return selection


def _find_replaced_codes(stored: list[CodeSet], saes: list[SaeFiles], out: str, overwrite: bool) -> list[CodeSet]:
    """Return the `stored` codes that `saes` omit, if `saes` has a new SAE. Replacing them requires `overwrite`."""

    def is_match(files: SaeFiles, codes: CodeSet) -> bool:
        has_collision = files.has_name_collision(codes.sae, codes.layer, codes.fingerprint)
        return has_collision or files.fingerprint == codes.fingerprint

    omitted_codes = [codes for codes in stored if not any(is_match(files, codes) for files in saes)]
    new_saes = [files for files in saes if not any(is_match(files, codes) for codes in stored)]
    if omitted_codes and new_saes and not overwrite:
        raise InputError(
            f"{out} already holds the codes of another SAE ({omitted_codes[0].sae}, not {new_saes[0].name}). "
            "Pass --append to keep both, or --overwrite to replace them."
        )
    return omitted_codes if new_saes else []


def _run_capture(
    write_plan: WritePlan, plan: CapturePlan, model: Model, spec: ModelSpec, device: str, progress: bool
) -> dict[str, Any]:
    cluster, manifest = current_cluster.get(), plan.layout.manifest
    windows = [plan.measures.add_answer_ids(window, model, plan.tokens) for window in write_plan.list_requests()]
    engine = model.engine if windows and not cluster else None

    def create_job(group: list[WindowRequest]) -> Job:
        if cluster:
            tokens = plan.tokens.select_rows(np.concatenate([window.rows for window in group]))
            return partial(spec.compute_windows, tokens, manifest.generated, group)
        return partial(compute_windows, model, plan.tokens, manifest.generated, progress_callback, group)

    start_time = time.perf_counter()
    token_count = estimate_token_count(windows, plan.tokens) if windows else 0
    if engine:
        engine.optimize_for(token_count)
    elif cluster:
        spec = replace(spec, token_count=token_count // max(1, len(cluster.workers)))
    groups = group_windows(windows, plan.tokens, plan.layout, device)
    with track_progress("Capturing", write_plan.missing_prompt_count, progress) as progress_callback:
        write_plan.run(((group, create_job(group)) for group in groups), cluster, progress_callback)
    seconds = time.perf_counter() - start_time
    if engine:
        plan.notes += engine.list_notes()
    if write_plan.corrupt_count:
        plan.notes.append(f"Repaired {write_plan.corrupt_count} corrupt part(s).")
    elif not write_plan.missing:
        plan.notes.append("The vectors were already complete, so the model did not run.")
    return {"plan": engine and engine.executor.name, "prompts_run": write_plan.missing_prompt_count, "seconds": seconds}


def _build_result(plan: CapturePlan, details: dict[str, Any]) -> Result:
    manifest = plan.layout.manifest
    summary = {
        "model": plan.model_name,
        "dtype": plan.dtype,
        "prompts": manifest.prompts,
        "tokens": manifest.token_count,
        "longest_prompt": int(plan.tokens.lengths.max()),
        "empty_rows": plan.empty_row_count,
        "truncated": plan.truncated_count,
        "width": manifest.width,
        "layers": format_layers(manifest.layers),
        "sites": manifest.sites,
        "token_choices": manifest.token_choices,
        "generated": manifest.generated and str(manifest.generated),
        **({"measures": manifest.measures} if manifest.measures else {}),
    }
    return Result("capture", pd.DataFrame(), {**summary, **details, "notes": plan.notes}, manifest.options)
