"""The cache key, parameters and summary entries that every result computed from a dataset shares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from basinscope.core.result import Result, to_jsonable
from basinscope.store.result_cache import ResultContext
from basinscope.store.schema.checksums import compute_checksum

if TYPE_CHECKING:
    from basinscope.analysis.data.dataset import Dataset


@dataclass
class DatasetContext(ResultContext):
    dataset: Dataset
    is_exact: bool
    """Whether the result covers every point even if the dataset is sampled."""
    label_column: str
    """The column whose values are checked for spelling variants."""

    def merge_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        dataset = self.dataset
        selection = {"layer": dataset.layer, "tokens": dataset.activation_key.tokens, "where": dataset.where}
        selection |= dataset.activation_key.site_parameters
        selection |= {"remove": dataset.removal.coding.column} if dataset.removal else {}
        transform = dataset.transform.parameters if dataset.transform else {}
        return (
            parameters | selection | self._describe_space() | transform | dataset.sampling | dataset.outlier_parameters
        )

    def get_cache_key(self) -> list[Any]:
        codes, outliers = self.dataset.codes, self.dataset.outlier_indices
        key = [codes and codes.fingerprint, *([compute_checksum(outliers)] if len(outliers) else [])]
        return [*key, self._count_points()] if self.dataset.activation_key.tokens == "all" else key

    def compute_result(self, compute: Callable[[], Result]) -> Result:
        dataset, result, point_count = self.dataset, compute(), len(self.dataset.full_dataset)
        result.rows.insert(0, "layer", dataset.layer)
        space = {} if dataset.space == "raw" else self._describe_space()
        summary = {
            "layer": dataset.layer,
            **dataset.activation_key.site_parameters,
            **self._count_points(),
            **space,
            **result.summary,
        }
        summary = dataset.annotate_summary(summary, self.label_column)
        notes = summary["notes"] + (dataset.codes.get_warnings() if dataset.codes else [])
        if dataset.sample is not None and not self.is_exact:
            summary |= {"approximate": True, "sample": len(dataset)}
            notes.append(
                f"Approximate: fitted on a seeded sample of {len(dataset):,} of {point_count:,} points. "
                "A larger --max-points takes more."
            )
        return replace(result, summary=to_jsonable({**summary, "notes": list(dict.fromkeys(notes))}))

    def _count_points(self) -> dict[str, int]:
        points = self.dataset.full_dataset
        if self.dataset.activation_key.tokens != "all":
            return {"prompts": len(points)}
        return {"prompts": len(np.unique(points.rows)), "points": len(points)}

    def _describe_space(self) -> dict[str, Any]:
        codes = self.dataset.codes
        return {"space": self.dataset.space, **({"sae": codes.sae} if codes else {})}
