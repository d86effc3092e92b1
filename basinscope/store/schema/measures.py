"""The columns that describe the model's own behavior. The model fills their arrays, as it does the vectors."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

MeasureColumn = Literal["loss", "entropy", "top_token", "target_logprob", "target_correct"]
MEASURE_COLUMNS: dict[str, tuple[MeasureColumn, ...]] = {"loss": ("loss",), "entropy": ("entropy", "top_token")}
"""The columns of each `--measure`."""
TARGET_COLUMNS: tuple[MeasureColumn, ...] = ("target_logprob", "target_correct")


@dataclass(frozen=True)
class MeasureKey:
    """The array of one column: text for `top_token`, and otherwise float32, with NaN where there is no value."""

    column: MeasureColumn

    @property
    def path(self) -> str:
        return f"measures/{self.column}"

    def format_cells(self, values: np.ndarray) -> list[str]:
        if self.column == "top_token":
            return values.tolist()
        cells = np.where(values == 1, "true", "false") if self.column == "target_correct" else values.astype(str)
        return np.where(np.isnan(values), "", cells).tolist()
