"""A study's outputs: its table of measurements and verdicts, and each result's CSV file and figure."""

import os
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

import basinscope
from basinscope.analysis.data.current_basins import ignore_current_basins
from basinscope.core.errors import InputError, OutputConflictError, format_choices
from basinscope.core.methods import Method
from basinscope.core.outputs import OutputDirectory, open_output
from basinscope.core.progress import create_console
from basinscope.core.result import Result, to_jsonable
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum

_NUMERIC_COLUMNS = ["published", "measured", "low", "high", "control"]
_COLUMNS = ["experiment", "quantity", *_NUMERIC_COLUMNS, "status", "claim", "verdict", "rule"]
_VERDICTS = {True: "holds", False: "does not hold", None: "cannot tell"}


def load_bundled_prompts(name: str) -> pd.DataFrame:
    """Read the model-written prompts of `data/{name}.csv`."""
    with (files("basinscope.studies") / "data" / f"{name}.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file, dtype=str)


def use_default_basins[**P](function: Callable[P, Result]) -> Callable[P, Result]:
    """Decorate `function` so that its analyses neither read nor replace a store's current basins."""
    return ignore_current_basins()(function)


def is_at_most(value: Any, bound: float) -> bool | None:
    """Return None if `value` is missing."""
    return None if pd.isna(value) else value <= bound


def is_at_least(value: Any, bound: float) -> bool | None:
    """Return None if `value` is missing."""
    return None if pd.isna(value) else value >= bound


def save_with_unique_name[T](name: str, definition: object, save: Callable[[str], T]) -> tuple[str, T]:
    """Call `save(name)`. On a name collision with another direction, retry with a hash of `definition` as a suffix."""
    try:
        return name, save(name)
    except InputError:  # the retry raises again if the cause was not the name
        name = f"{name}-{compute_checksum(to_jsonable(definition))[:8]}"
        return name, save(name)


class StudyAbortedError(InputError):
    """An input error that aborts the whole study. Any other `InputError` skips one experiment."""


class Findings:
    """Collects the rows of a study's result, and writes its output directory."""

    def __init__(
        self, out: str | os.PathLike[str], *, inputs: Iterable[object], overwrite: bool, figures: bool, progress: bool
    ) -> None:
        file_names = ["findings.csv", "findings.json", *(["report.html"] if figures else [])]
        self.directory = OutputDirectory(out, file_names, inputs=inputs, overwrite=overwrite)
        self._draws_figures, self._shows_progress = figures, progress
        self.notes: list[str] = []
        self._rows: list[dict[str, Any]] = []
        self._experiment_name = ""
        self._results: list[Result] = []

    def run_experiment(self, name: str, experiment: Callable[[], None]) -> None:
        """Call `experiment`. If the prompts or the model do not support it, record the error and continue."""
        self._experiment_name = name
        if self._shows_progress:
            create_console(stderr=True).print(f"Experiment: {name}")
        try:
            experiment()
        except OutputConflictError, StudyAbortedError:
            raise
        except InputError as error:
            self.record_claim("The experiment's claims", None, f"It could not run: {error}", "not measured", None)
            self.notes.append(f"Experiment {name} could not run. {error}")

    def save_result(self, name: str, result: Result, *, figure: bool = True) -> Result:
        """Write `tables/{name}.csv` and `figures/{name}.png`, and return `result`."""
        with self.directory.reserve_path(f"tables/{name}.csv") as path:
            result.to_csv(path)
        if figure and self._draws_figures:
            with self.directory.reserve_path(f"figures/{name}.png") as path:
                path.parent.mkdir(exist_ok=True)
                result.plot(path)
        self._results.append(result)
        if outliers := result.summary.get("outliers"):
            self.notes.append(f"Fits excluded outliers: {format_choices(outliers, 5)}.")
        return result

    def record_value(self, quantity: str, measured: Any, published: float | None = None, **columns: Any) -> None:
        row = {"experiment": self._experiment_name, "quantity": quantity, "published": published, "measured": measured}
        self._rows.append(to_jsonable(row | columns))

    def record_claim(
        self,
        claim: str,
        holds: Any,
        rule: str,
        quantity: str,
        measured: Any,
        published: float | None = None,
        **columns: Any,
    ) -> None:
        """Record a value with a verdict. `holds` is None if `rule` is inconclusive."""
        verdict = _VERDICTS[None if holds is None else bool(holds)]
        self.record_value(quantity, measured, published, claim=claim, verdict=verdict, rule=rule, **columns)

    def finalize(
        self, method: Method, store: StoreReader, summary: dict[str, Any], parameters: dict[str, Any]
    ) -> Result:
        """Save the findings in `store`, write the report and the `findings` files, and return the study's result."""
        rows = pd.DataFrame(self._rows, columns=_COLUMNS).astype(dict.fromkeys(_NUMERIC_COLUMNS, np.float64))
        counts = {verdict.replace(" ", "_"): (rows["verdict"] == verdict).sum() for verdict in _VERDICTS.values()}
        summary = {**summary, "out": str(self.directory.path), **counts, "notes": list(dict.fromkeys(self.notes))}
        summary, parameters = to_jsonable(summary), to_jsonable(parameters)
        # The store may be shared, so its copy omits the keys and error messages that can contain a local path.
        stored_summary = {key: summary[key] for key in summary if key not in ("out", "model", "other_model", "notes")}
        stored_rows = rows.assign(rule=rows["rule"].mask(rows["quantity"] == "not measured", "It could not run."))
        store.results.save_findings(method, Result(method.name, stored_rows, stored_summary, parameters))
        if self._draws_figures:
            from_other_stores = [
                result
                for result in self._results
                if result.source is not None and result.source.location != store.location
            ]
            path = self.directory.path / "report.html"
            report = basinscope.write_report(store, path, seed=parameters["seed"], also=from_other_stores)
            summary["report"] = report.summary["out"]
        result = Result(method.name, rows, summary, parameters)
        with self.directory.reserve_path("findings.csv") as path:
            result.to_csv(path)
        with self.directory.reserve_path("findings.json") as path, open_output(path) as file:
            file.write(result.to_json().encode())
        return result
