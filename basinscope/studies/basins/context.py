"""The stores, the compass direction and the SAEs that the basin study's experiments share, created on first use."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

import basinscope
from basinscope.core.errors import InputError
from basinscope.core.layers import Layer, get_layer_depth
from basinscope.core.result import Result
from basinscope.injection.session import InjectionSession
from basinscope.prompts.fields import escape_fields
from basinscope.prompts.selection import RowCondition
from basinscope.sae import find_sae
from basinscope.store.catalog.items import IMPORT_METHOD
from basinscope.store.directions import Direction, find_direction
from basinscope.store.opening import open_store
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum
from basinscope.studies.findings import Findings, StudyAbortedError, load_bundled_prompts, save_with_unique_name

if TYPE_CHECKING:
    from basinscope.model.loading import Model

_EARLY_DEPTH_FRACTION = 17 / 62  # layer 16 of the published study's model
_MAX_TRAINING_PROMPTS = 1_000
_PAIRED_BASIN_COUNT = 3
_MAX_NEW_TOKENS = 30


class CompassGroups(NamedTuple):
    store: StoreReader
    toward: RowCondition
    away: RowCondition


class StudySae(NamedTuple):
    source: str | os.PathLike[str]
    layer: Layer


class TransferStores(NamedTuple):
    other: StoreReader
    """The study's prompts in the second model."""
    control: StoreReader
    """Unrelated sentences in the first model."""
    other_control: StoreReader
    """The same sentences in the second model."""


@dataclass
class BasinStudy:
    findings: Findings
    store: StoreReader
    model: Model
    other_model: Model
    owns_model: bool
    """Whether the study loaded `model`, and so may unload it."""
    toward: RowCondition | None
    away: RowCondition | None
    sae_sources: Sequence[str | os.PathLike[str]]
    allow_other_model: bool
    formatting_options: dict[str, Any]
    capture_options: dict[str, Any]
    step_count: int
    seed: int

    def __post_init__(self) -> None:
        key = self.store.resolve_activation_key(None, None)
        self.layer, self.tokens, self.progress = key.layer, key.tokens, self.capture_options["progress"]
        self.injection_options: dict[str, Any] = {"model": self.model, "progress": self.progress}

    def sample_prompts(self, max_count: int) -> pd.DataFrame:
        rng = np.random.default_rng(self.seed)
        return self.store.prompts.sample(min(max_count, len(self.store)), random_state=rng).sort_index()

    def capture_store(self, name: str, table: pd.DataFrame, model: Model | None = None, **options: Any) -> StoreReader:
        """Capture `table` into `{name}.zarr`, with the main store's chat options if `model` has a chat template."""
        model, path = model or self.model, self.findings.directory.path / f"{name}.zarr"
        chat = self.formatting_options["chat"] and model.has_chat_template
        tokens = self.tokens if chat or self.tokens != "last-user" else "last"
        options = {
            "tokens": tokens,
            **self.capture_options,
            **(self._adapt_formatting(table) if chat else {}),
            **options,
        }
        text_column = None if chat and "messages" in table else "text"
        try:
            basinscope.capture_prompts(table, model, path, text_column=text_column, **options)
        except InputError as error:
            raise StudyAbortedError(str(error)) from error
        return open_store(path)

    def _adapt_formatting(self, table: pd.DataFrame) -> dict[str, Any]:
        """A table that lacks the main store's columns is formatted as `inject` formats a new prompt."""
        if set(self.store.manifest.columns) <= set(table):
            return self.formatting_options
        shared = InjectionSession(self.store).formatter.shared_format
        texts = {"system": shared.system, "prefill": shared.prefill}
        return self.formatting_options | {name: text and escape_fields(text) for name, text in texts.items()}

    @cached_property
    def compass_groups(self) -> CompassGroups:
        if self.toward and self.away:
            return CompassGroups(self.store, self.toward, self.away)
        self.findings.notes.append("With no --toward and --away, the compass is the bundled, model-written one.")
        store = self.capture_store("compass", load_bundled_prompts("compass"), layer=self.store.manifest.layers)
        return CompassGroups(store, "group=compass", "group=control")

    @cached_property
    def compass_scores(self) -> Result:
        groups = self.compass_groups
        return save_with_unique_name(
            "compass", groups[1:], lambda name: basinscope.analyze_direction(*groups, name=name, layer=self.layer)
        )[1]

    @cached_property
    def compass(self) -> Direction:
        """The compass direction. One that was fitted on another store is also saved in the main store."""
        direction = find_direction(self.compass_groups.store, self.compass_scores.summary["name"])
        if self.compass_groups.store is self.store:
            return direction
        origin = self.store.catalog.create_origin(IMPORT_METHOD, {"file": "compass.zarr"}, [])
        name, _ = save_with_unique_name(
            "compass",
            direction.fingerprint,
            lambda name: self.store.catalog.save_direction(name, direction.vectors, origin),
        )
        return replace(direction, name=name)

    @cached_property
    def saes(self) -> dict[str, StudySae]:
        """`early` is the shallowest SAE, for ablation, and `main` is the one nearest to `self.layer`."""
        saes = [StudySae(source, find_sae(source).layer) for source in self.sae_sources] or self._train_saes()
        return {
            "early": min(saes, key=lambda sae: get_layer_depth(sae.layer)),
            "main": min(saes, key=lambda sae: abs(get_layer_depth(sae.layer) - get_layer_depth(self.layer))),
        }

    def _train_saes(self) -> list[StudySae]:
        early_depth = _EARLY_DEPTH_FRACTION * self.model.block_count
        early_layer = min(self.store.manifest.layers, key=lambda layer: abs(get_layer_depth(layer) - early_depth))
        layers = sorted({early_layer, self.layer}, key=get_layer_depth)
        tables = self.sample_prompts(_MAX_TRAINING_PROMPTS), load_bundled_prompts("compass"), self.ablation_prompts
        store = self.capture_store("tokens", pd.concat(tables)[["text"]].drop_duplicates(), tokens="all", layer=layers)
        saes = []
        for layer in layers:
            # The name includes a hash of the training data, so that a resumed study never loads a stale SAE.
            data_checksum = store.get_array_checksum(store.resolve_activation_key(layer, "all"))
            directory = self.findings.directory.path / f"sae-{layer}-{compute_checksum([data_checksum, self.seed])[:8]}"
            if not (directory / "cfg.json").exists():
                options: dict[str, Any] = {"device": self.model.device, "progress": self.progress, "overwrite": True}
                basinscope.sae_train(store, directory, layer=layer, seed=self.seed, **options)
            saes.append(StudySae(directory, layer))
        return saes

    @cached_property
    def encoded_store(self) -> StoreReader:
        """The compass's store, reopened after both SAEs have encoded it and the main store."""
        sources = list(dict.fromkeys(sae.source for sae in self.saes.values()))
        options = {"device": self.model.device, "overwrite": self.capture_options["overwrite"]}
        for store in dict.fromkeys([self.store, self.compass_groups.store]):
            result = basinscope.sae_encode(store, sources, allow_other_model=self.allow_other_model, **options)
            self.findings.save_result(f"sae-fit-{Path(store.location).stem}", result, figure=False)
        store = open_store(self.compass_groups.store, reload=True)
        fingerprints = {find_sae(source).fingerprint for source in sources}
        for codes in store.manifest.codes:
            if codes.fingerprint in fingerprints:
                self.findings.notes += codes.get_warnings()
        return store

    def get_code_options(self, sae_role: str) -> dict[str, Any]:
        """Return the keywords that make an analysis use the codes of `self.saes[sae_role]`."""
        source, layer = self.saes[sae_role]
        return {"sae": find_sae(source).fingerprint, "layer": layer}

    @cached_property
    def ablation_prompts(self) -> pd.DataFrame:
        table = load_bundled_prompts("ablation")
        return (
            table if self.formatting_options["chat"] else table.assign(text="User: " + table["text"] + "\nAssistant:")
        )

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The default pairs of `analyze_detours` for the largest basins, with the columns `a`, `b` and `kind`."""
        pairs = basinscope.analyze_detours(self.store, layer=self.layer, seed=self.seed).rows[["a", "b", "kind"]]
        # Pairs are ordered by basin size. `a` is a basin's most central prompt, and so is `b` in a pair across basins.
        central_ids = pd.unique(pairs.loc[pairs["kind"] == "across", ["a", "b"]].to_numpy().ravel())
        excluded_ids = central_ids[_PAIRED_BASIN_COUNT:]
        return pairs[~pairs["a"].isin(excluded_ids) & ~pairs["b"].isin(excluded_ids)].reset_index(drop=True)

    def get_id_pairs(self, kind: str | None = None) -> list[list[str]]:
        """Return the pairs of one `kind`, or all pairs if there is none of that kind."""
        pairs = self.pairs[self.pairs["kind"] == kind]
        return (pairs if len(pairs) else self.pairs)[["a", "b"]].to_numpy().tolist()

    def interpolate_pairs(self, store: StoreReader, model: Model) -> Result:
        longest_prompt = store.tokens.get_ids(int(store.tokens.lengths.argmax()))
        token_count = model.clamp_max_new_tokens(longest_prompt, _MAX_NEW_TOKENS)
        return basinscope.inject_interpolate(
            store, self.get_id_pairs(), max_new_tokens=token_count, model=model, progress=self.progress
        )

    @cached_property
    def interpolations(self) -> Result:
        result = self.interpolate_pairs(self.store, self.model)
        for pair, kind in zip(result.summary["each_pair"], self.pairs["kind"], strict=True):
            pair["kind"] = kind
        return result

    @cached_property
    def transfer_stores(self) -> TransferStores:
        """The first model is unloaded after its last capture, so that only one model is in memory."""
        table = load_bundled_prompts("compass").query("group == 'control'").head(len(self.store))
        control = self.capture_store("control", table, layer=self.layer)
        if self.owns_model:
            self.model.unload()
        other_control = self.capture_store("other-control", table, self.other_model)
        other = self.capture_store("other", self.store.prompts, self.other_model, truncate=True)
        return TransferStores(other, control, other_control)
