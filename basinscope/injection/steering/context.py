"""The parameters, cache key, summary keys and notes that every steering result shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.session import InjectionContext
from basinscope.injection.steering.trials import TrialRunner
from basinscope.store.directions import Direction
from basinscope.store.schema.token_choices import get_span_column


def omit_prompt_texts(parameters: dict[str, Any]) -> dict[str, Any]:
    """A `Method.override_options`. `--prompt` cannot reproduce an experiment that reads columns."""
    return {"prompts": None} if "prompt_file" in parameters else {}


@dataclass
class SteeringContext(InjectionContext):
    trials: TrialRunner
    directions: list[Direction]
    read_at: ReadLocation
    notes: list[str]

    @property
    def _labels(self) -> dict[str, Any]:
        names = dict.fromkeys(direction.name for direction in self.directions)
        labels = {"direction": ", ".join(names) or None, "metric": self.trials.metric.name}
        sites = list(dict.fromkeys(direction.site for direction in self.directions))
        return labels if sites in ([], ["resid"]) else {**labels, "direction_site": ", ".join(sites)}

    def merge_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        prompts = self.trials.prompts
        parameters = {**self._labels, **self.trials.metric.parameters, "prompts": prompts.texts, **parameters}
        parameters |= {"read_at": self.read_at, "relative": self.trials.relative, "raw": prompts.raw}
        parameters["fingerprints"] = {direction.name: direction.fingerprint for direction in self.directions}
        if prompts.stored_rows:
            parameters |= {"prompts": prompts.contents, "where": prompts.conditions}
        if self.trials.metric.columns or get_span_column(self.trials.positions.at):
            parameters |= {**prompts.source_parameters, "where": prompts.conditions}
        return parameters

    def get_cache_key(self) -> list[Any]:
        directions = [[direction.groups, direction.fingerprint] for direction in self.directions]
        cells = [
            self.trials.prompts.table["id"].tolist(),
            self.trials.answers.texts,
            self.trials.positions.get_cache_key(),
        ]
        return [*super().get_cache_key(), self.trials.prompts.get_cache_key(), directions, cells]

    def compute_result(self, compute: Callable[[], Result]) -> Result:
        result = super().compute_result(compute)
        result.rows, result.summary = result.rows.reset_index(drop=True), self._labels | result.summary
        result.summary["notes"][:0] = self.trials.answers.list_notes()
        return result

    def finalize_result(self, result: Result) -> None:
        super().finalize_result(result)
        result.summary["notes"][:0] = self.notes
