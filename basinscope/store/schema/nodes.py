"""Descriptions of the groups and arrays in a container."""

from dataclasses import dataclass
from typing import Any, Literal

Compressor = Literal["zstd", "lz4"]


@dataclass(frozen=True)
class ArraySpec:
    path: str
    shape: tuple[int, ...]
    chunk_rows: int
    dtype: Literal["float32", "int32", "int64", "string"]
    dimensions: tuple[str, ...]
    compressor: Compressor = "zstd"


@dataclass(frozen=True)
class GroupSpec:
    path: str
    matrix_shape: tuple[int, int] | None = None
    """Set for a group whose arrays form a CSR matrix."""

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes by which anndata recognizes a sparse matrix."""
        if self.matrix_shape is None:
            return {}
        return {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": list(self.matrix_shape)}


NodeSpec = ArraySpec | GroupSpec
