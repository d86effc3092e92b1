"""Random sequences of commands, on directories, zips and HDF5 files, against `StoreModel`.

After each step, a `Store` that has stayed open, lines of the same `batch` and a fresh open must agree with the model.
Only the public API and command lines are used. BASINSCOPE_TEST_SEQUENCES sets the number of sequences.

To cover another command, add a rule that updates the model and then calls `run_command`. If the command must be
refused, leave the model as it is and pass `is_refused=True`.
"""

import os
import shlex
import shutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import basinscope
from basinscope import InputError
from tests.support.reference_model import ReferenceModel
from tests.support.store_model import Item, StoreModel, merge_models

DIRECTORIES = ("a.zarr", "b.zarr", "c.zarr")
ARCHIVES = ("x.zip", "y.zip", "x.h5", "y.h5")
COLUMNS = ("label", "group", "basin")
LAYERS = (0, 1)
PROMPT_COUNT = 8
FUNCTION_NAMES = {"import": "import_vectors", "capture": "capture_prompts"}


def normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def format_line(command, arguments, options):
    words = [word for argument in arguments for word in (argument if isinstance(argument, list) else [argument])]
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        for item in value if isinstance(value, list) else [value]:
            words += [flag] if item is True else [] if item is False or item is None else [flag, item]
    return f"{command} {shlex.join(map(str, words))}"


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, language_model, compute_vectors):
        super().__init__()
        self.language_model, self.compute_vectors = language_model, compute_vectors
        self.models = {}
        """By path. Copies of an archive share one."""
        self.open_stores = {}
        """By path. Each stays open from the first time that a store was there."""
        self.batch_lines = {}
        """By path: the lines that read the store as it was after the previous step."""
        self.last_paths, self.last_column, self.packed_contents = [], "group", []
        self.rng = None
        """Chooses the rules' arguments. Hypothesis's own draws repeat, which keeps a short sequence on one store."""

    # Running and checking

    def choose(self, values):
        values = list(values)
        return values[self.rng.integers(len(values))]

    def choose_store(self):
        """Return the path of a store, its model, and whether to pass --overwrite."""
        path = self.choose(self.models)
        return path, self.models[path], self.choose([False, True])

    def run_command(self, command, *arguments, is_refused=False, **options):
        """Run it with paths, with open stores, or in a `batch` between lines that read its stores."""
        words = [*arguments, *(word for value in arguments if isinstance(value, list) for word in value)]
        paths = [path for path in self.models if path in (*words, options.get("out"))]
        route = "path" if command == "capture" else self.choose(["path", "open store", "batch"])
        note(f"By {route}: {format_line(command, arguments, options)}")
        function = getattr(basinscope, FUNCTION_NAMES.get(command, command.replace(" ", "_")))
        with pytest.raises(InputError) if is_refused else nullcontext():
            if route == "batch":
                lines = [line for path in paths for line in self.batch_lines.get(path, ())]
                return self.check_batch(paths, [*lines, format_line(command, arguments, options)])
            if route == "open store" and isinstance(arguments[0], str):
                arguments = self.open_stores.get(arguments[0], arguments[0]), *arguments[1:]
            result = function(*arguments, **options)
        self.check_batch(paths)
        return None if is_refused else result

    def list_batch_lines(self, path):
        table = self.models[path].build_table()
        options = {"id": table["id"][0], "k": len(table), "layer": 1, "by": self.get_read_column(table)}
        return [f"results {path}", format_line("analyze nearest", [path], options)]

    def get_read_column(self, table):
        return self.last_column if self.last_column in table else "group"

    def check_batch(self, paths, earlier_lines=()):
        """Run `earlier_lines`, read `paths` in the same batch, and return the result of the last earlier line."""
        lines = [*earlier_lines, *(line for path in paths for line in self.list_batch_lines(path))]
        results, self.last_paths = basinscope.run_batch(lines), paths
        for path, (listing, nearest) in zip(paths, batched(results[len(earlier_lines) :], 2, strict=True), strict=True):
            self.check_listing(listing, model := self.models[path])
            table = model.build_table()
            rows = nearest.rows.set_index("neighbor").loc[table["id"][1:]]
            assert rows["label"].fillna("").tolist() == model.list_labels(self.get_read_column(table))[1:].tolist()
            distances = np.linalg.norm(model.vectors[1:, 1] - model.vectors[0, 1], axis=1)
            np.testing.assert_allclose(rows["distance"], distances, atol=1e-3)
        return results[len(earlier_lines) - 1]

    def check_listing(self, result, model):
        rows = result.rows[result.rows["kind"].isin(["column", "direction", "probe"])]
        expected = {key: "current" if model.is_current(*key) else "outdated" for key in model.items}
        assert {(row.kind, row.name): row.status for row in rows.itertuples()} == expected

    @invariant()
    def check_stores(self):
        """Check every open store. To save time, open again only those of the last command, and one other."""
        fresh_paths = {*self.last_paths, self.choose(self.models), *(self.models.keys() - self.open_stores.keys())}
        for path, model in self.models.items():
            stores = [self.open_stores[path]] if path in self.open_stores else []
            stores += [basinscope.open(path)] if path in fresh_paths else []
            self.open_stores[path] = stores[0]
            for store in stores:
                assert store.prompts.to_dict("list") == model.build_table().to_dict("list")
                np.testing.assert_allclose(store.vectors(1), model.vectors[:, 1], atol=1e-4)
                self.check_listing(basinscope.results(store), model)
                for (kind, name), item in model.items.items():
                    if kind == "direction" and model.is_current(kind, name):
                        np.testing.assert_allclose(store.direction(name, 1), item.value[1], atol=1e-3)
        self.batch_lines = {path: self.list_batch_lines(path) for path in self.models}

    def write_directory(self, command, *arguments, out, model, overwrite, **options):
        """Replacing a store keeps its saved items. Without --overwrite, only the same store is accepted."""
        previous = self.models.get(out)
        if previous is None or overwrite:
            self.models[out] = replace(model, user_items=previous.user_items if previous else {})
        with suppress(InputError) if previous and not overwrite else nullcontext():
            self.run_command(command, *arguments, out=out, overwrite=overwrite, **options)
            assert self.models[out].snapshot_inputs(None) == model.snapshot_inputs(None)

    def choose_column(self, model):
        """A column, its labels, and its first label."""
        table = model.build_table()
        name = self.choose(name for name in COLUMNS if name in table and any(model.list_labels(name)))
        return name, (labels := model.list_labels(name)), min(filter(None, labels))

    def create_table(self):
        """Tables often share their ids and texts, so that saved values meet other vectors and other columns."""
        numbers = np.arange(PROMPT_COUNT)
        prefix = self.choose(["one", "one", "two"])
        table = {"id": numbers.astype(str), "text": [f"{prefix} {number}" for number in numbers]}
        for name in COLUMNS[self.choose([0, 1, 1]) : 2]:
            table[name] = self.rng.permutation(list("ab" * (PROMPT_COUNT // 2)))
        return pd.DataFrame(table)

    # Rules

    @initialize(seed=st.integers(0, 2**32))
    def create_stores(self, seed):
        self.rng = np.random.default_rng(seed)
        self.create_store()
        self.annotate()
        self.pack()

    @rule()
    def create_store(self):
        table, options = self.create_table(), {"out": self.choose(DIRECTORIES), "overwrite": self.rng.random() < 0.8}
        table.to_csv("prompts.csv", index=False)
        if self.rng.integers(2):
            model = StoreModel(table, self.compute_vectors(table["text"]), is_capture=True)
            options |= {"layer": "0,1", "tokens": "last"}
            self.write_directory("capture", "prompts.csv", self.language_model, model=model, **options)
        else:
            np.save("vectors.npy", vectors := self.rng.standard_normal((PROMPT_COUNT, len(LAYERS), 4), np.float32))
            model = StoreModel(table, vectors, is_capture=False)
            self.write_directory("import", "vectors.npy", prompts="prompts.csv", model=model, **options)

    @rule()
    def append(self):
        paths = [path for path, model in self.models.items() if model.is_capture and not model.is_archive]
        if not paths:
            self.create_store()
            return
        path = self.choose(paths)
        model, number = self.models[path], self.rng.integers(10**6)
        row = pd.DataFrame({"id": [f"new{number}"], "text": f"new {number}", "group": "a"})
        model.captured = pd.concat([model.captured, row], ignore_index=True).fillna("")
        model.vectors = np.concatenate([model.vectors, self.compute_vectors(row["text"])])
        row.to_csv("prompts.csv", index=False)
        self.run_command("capture", "prompts.csv", self.language_model, out=path, append=True)

    @rule()
    def annotate(self):
        path, model, overwrite = self.choose_store()
        name = self.last_column = self.choose(COLUMNS)
        rows = self.rng.permutation(len(model.captured))[: self.choose([1, len(model.captured)])]
        values = dict(zip(rows, self.rng.choice(["a", "b", "-1"], len(rows)).tolist(), strict=True))
        pd.DataFrame({"id": model.captured["id"][rows], name: values.values()}).to_csv("labels.csv", index=False)
        previous = model.list_values(name)
        replaced = [previous[row] for row, value in values.items() if previous[row] != value]
        is_refused = any(replaced) and not overwrite
        if replaced and not is_refused:
            item = model.items.get(("column", name), Item({}))
            cells = item.value | model.create_cells(name, values)
            model.user_items["column", name] = replace(item, value=cells, is_edited=True)
        self.run_command("annotate", path, "labels.csv", overwrite=overwrite, is_refused=is_refused)

    @rule()
    def analyze(self):
        path, model, _ = self.choose_store()
        name, labels, _ = self.choose_column(model)
        result = self.run_command("analyze centroids", path, by=name, layer=1)
        assert sorted(result.rows["basin"]) == sorted(set(labels) - {""})
        for label, centroid in zip(result.rows["basin"], result.arrays["centroids"], strict=True):
            np.testing.assert_allclose(centroid, model.vectors[labels == label, 1].mean(axis=0), atol=1e-4)

    @rule()
    def save_basins(self):
        """With this `eps`, the selected prompts are one basin."""
        path, model, overwrite = self.choose_store()
        name, labels, label = self.choose_column(model)
        if (labels == label).sum() < 3:
            return
        existing = model.items.get(("column", "basin"))
        is_user_column = "basin" in model.captured if existing is None else existing.is_edited
        if existing and "basin" in model.captured and not overwrite:
            return  # whether a later capture made it the user's column is unspecified
        is_refused = (is_user_column or name == "basin") and not overwrite
        if not is_refused:
            cells = model.create_cells("basin", dict(enumerate(np.where(labels == label, "0", "-1").tolist())))
            read_column = None if name == "basin" else name
            model.user_items["column", "basin"] = Item(
                cells, ("basins",), read_column, model.snapshot_inputs(read_column)
            )
        self.last_column = "basin"
        options = {"where": f"{name}={label}", "eps": 1e6, "min_samples": 2, "draws": 0, "layer": 1, "name": "basin"}
        self.run_command("analyze basins", path, **options, overwrite=overwrite, is_refused=is_refused)

    @rule()
    def save_direction(self):
        path, model, overwrite = self.choose_store()
        column, labels, label = self.choose_column(model)
        toward, away = model.vectors[labels == label], model.vectors[(labels != label) & (labels != "")]
        if not len(away) or np.allclose(toward.mean(axis=0), away.mean(axis=0), atol=1e-4):
            return
        name, conditions = (
            self.choose(["first", "second"]),
            [f"{column}={value}" for value in np.unique(labels) if value],
        )
        existing = model.items.get(("direction", name))
        is_refused = existing is not None and existing.definition != tuple(conditions) and not overwrite
        if not is_refused:
            vectors = dict(enumerate(normalize(toward.mean(axis=0) - away.mean(axis=0))))
            model.user_items["direction", name] = Item(
                vectors, tuple(conditions), column, model.snapshot_inputs(column)
            )
        options = {"toward": conditions[0], "away": conditions[1:], "name": name, "overwrite": overwrite}
        self.run_command("analyze direction", path, **options, is_refused=is_refused)

    @rule()
    def save_probe(self):
        path, model, overwrite = self.choose_store()
        column, labels, _ = self.choose_column(model)
        counts = model.captured["text"][labels != ""].groupby(labels[labels != ""]).nunique()
        if len(counts) != 2 or counts.min() < 3 or model.captured["text"].duplicated().any():
            return
        name, layers = self.choose(["first", "second"]), self.choose([LAYERS, LAYERS[1:]])
        existing, definition, vectors = model.items.get(("direction", name)), ("probe", column, *counts.index), {}
        calibration = {}
        if counts.iloc[0] > 3 and self.rng.integers(2):  # one negative is enough for this rate
            calibration = {"calibrate": f"id=={model.captured['id'][labels == counts.index[0]].iloc[0]}", "fpr": 0.5}
        definition += tuple(calibration.values())
        is_kept = existing is None or (existing.definition == definition and set(existing.value) <= set(layers))
        is_refused = not is_kept and not overwrite
        if not is_refused:
            model.user_items["direction", name] = Item(vectors, definition, column, model.snapshot_inputs(column))
        options = {"by": column, "layer": ",".join(map(str, layers)), "name": name, "overwrite": overwrite}
        if result := self.run_command("analyze probe", path, **options, **calibration, is_refused=is_refused):
            vectors.update({layer: normalize(result.arrays[f"direction/{layer}"]) for layer in layers})

    @rule()
    def save_regression_and_predictions(self):
        """The ids are numbers until a prompt is appended."""
        path, model, _ = self.choose_store()
        is_refused = not model.captured["id"].str.isdecimal().all() or model.captured["text"].nunique() < 6
        if not is_refused:
            model.user_items["probe", "third"] = Item({}, ("regression",), None, model.snapshot_inputs(None))
            model.user_items["column", "predicted"] = Item(cells := {}, ("probe",), None, model.snapshot_inputs(None))
        options = {"by": "id", "task": "regression", "name": "third", "predictions": "predicted"}
        if result := self.run_command("analyze probe", path, **options, is_refused=is_refused):
            cells |= model.create_cells("predicted", dict(enumerate(map(str, result.arrays["predicted"].tolist()))))

    @rule()
    def save_difference(self):
        """The other store is not among those that the rules change."""
        path, model, overwrite = self.choose_store()
        name, shift = self.choose(["first", "second"]), np.arange(model.vectors.shape[2]) + self.choose([1, -9])
        vectors, table = (model.vectors + shift).astype(np.float32), model.captured[["id", "text"]]
        basinscope.import_vectors(vectors, "other.zarr", prompts=table, overwrite=True)
        existing, definition = model.items.get(("direction", name)), ("diff", vectors.tobytes())
        if not (is_refused := existing is not None and existing.definition != definition and not overwrite):
            unit_vectors = dict.fromkeys(LAYERS, normalize(shift))
            model.user_items["direction", name] = Item(unit_vectors, definition, None, model.snapshot_inputs(None))
        self.run_command("analyze diff", path, "other.zarr", name=name, overwrite=overwrite, is_refused=is_refused)

    @rule()
    def import_exported_probe(self):
        """A probe or a direction gives the same scores after an export and an import into any store of its model."""
        source, source_model, _ = self.choose_store()
        if not (keys := [key for key in source_model.items if key[0] != "column" and source_model.is_current(*key)]):
            self.save_regression_and_predictions()
            return
        (kind, name), (path, model, _) = self.choose(keys), self.choose_store()
        self.run_command("direction export", source, name, "probe.safetensors", overwrite=True)
        item, width, new_name = source_model.items[kind, name], source_model.vectors.shape[2], f"imported-{kind}"
        expected = None
        if not (is_refused := width != model.vectors.shape[2]):
            expected = basinscope.analyze_score(path, name, from_store=source).rows["score"]
            model.user_items[kind, new_name] = Item(item.value, item.definition, width=width)
        options = {"name": new_name, "overwrite": True, "is_refused": is_refused}
        if self.run_command("direction import", path, "probe.safetensors", **options):
            np.testing.assert_allclose(basinscope.analyze_score(path, new_name).rows["score"], expected, atol=1e-4)

    @rule()
    def save_scores(self):
        """An outdated direction still applies, unless the store now holds another model."""
        path, model, _ = self.choose_store()
        name = self.choose([name for kind, name in model.items if kind == "direction"] or ["absent"])
        item = model.items.get(("direction", name))
        if not (is_refused := item is None or len(item.value[1]) != model.vectors.shape[2]):
            fit = name, model.snapshot_fit(name)
            model.user_items["column", "score"] = Item(
                cells := {}, ("score",), None, model.snapshot_inputs(None), fit=fit
            )
        if result := self.run_command("analyze score", path, using=name, layer=1, name="score", is_refused=is_refused):
            cells |= model.create_cells("score", dict(enumerate(map(str, result.rows["score"]))))
            assert np.corrcoef(result.rows["score"], model.vectors[:, 1] @ item.value[1])[0, 1] > 0.999

    @rule()
    def delete(self):
        path, model, _ = self.choose_store()
        keys = list(dict.fromkeys(self.choose(model.items or [("column", "absent")]) for _ in range(2)))
        if not (is_refused := any(key not in model.user_items for key in keys)):
            for key in keys:
                del model.user_items[key]
        self.last_column = keys[0][1]
        self.run_command("results", path, delete=list(map(":".join, keys)), is_refused=is_refused)

    @rule()
    def merge(self):
        first, model, overwrite = self.choose_store()
        paths = [path for path, other in self.models.items() if other.is_capture == model.is_capture and path != first]
        if not paths or len(model.captured) > 3 * PROMPT_COUNT:
            return
        sources = [first, self.choose(paths)]
        names = [Path(path).stem for path in sources]
        names = names if names[0] != names[1] else [f"{names[0]}-1", f"{names[0]}-2"]
        merged = merge_models(dict(zip(names, map(self.models.get, sources), strict=True)))
        out = self.choose(path for path in DIRECTORIES if path not in sources)
        self.write_directory("merge", sources, out=out, model=merged, overwrite=overwrite)

    @rule()
    def pack(self):
        path, model, overwrite = self.choose_store()
        column, labels, label = self.choose_column(model)
        where = f"{column}={label}" if self.rng.random() < 0.3 and (labels == label).sum() > 2 else None
        archive = model.pack(np.flatnonzero((labels == label) | (where is None)))
        content = archive.build_table().to_dict("list"), archive.vectors.tobytes(), set(archive.items)
        if content in self.packed_contents:
            return  # whether equal archives with different bytes share the user's items is unspecified
        out = self.choose(other for other in ARCHIVES if other != path)
        if not (is_refused := out in self.models and not overwrite):
            self.models[out] = archive
            self.packed_contents.append(content)
        self.run_command("pack", path, out, where=where, overwrite=overwrite, is_refused=is_refused)

    @rule()
    def rename_or_copy(self):
        """A copy of an archive is the same archive. Either may replace another store."""
        path, model, is_copy = self.choose_store()
        paths = (other for other in DIRECTORIES + ARCHIVES if other != path and Path(other).suffix == Path(path).suffix)
        out = self.choose(paths)
        note(f"{'cp' if model.is_archive and is_copy else 'mv'} {path} {out}")
        if model.is_archive and is_copy:
            shutil.copyfile(path, out)
        else:
            if not model.is_archive and out in self.models:
                shutil.rmtree(out)
            Path(path).replace(out)
            del self.models[path]
        self.models[out] = model
        self.check_batch([out])


@pytest.mark.slow
def test_every_reader_agrees_with_the_model_after_each_step(llama, tmp_path_factory, monkeypatch):
    reference = ReferenceModel(llama.name)

    @cache
    def compute_text_vectors(text):
        states = reference.compute_states(llama.tokenizer(text)["input_ids"])
        return np.stack([states[layer][-1] for layer in LAYERS])

    def create_machine():
        monkeypatch.chdir(tmp_path_factory.mktemp("stores"))
        monkeypatch.setenv("BASINSCOPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        return StoreMachine(llama, lambda texts: np.stack(list(map(compute_text_vectors, texts))))

    sequence_count = int(os.environ.get("BASINSCOPE_TEST_SEQUENCES", "3"))
    run_state_machine_as_test(
        create_machine, settings=settings(max_examples=sequence_count, stateful_step_count=20, phases=[Phase.generate])
    )
