"""A cached result's files: a document with its origin, and the parts of its binary data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from basinscope.core.errors import DamagedStoreError
from basinscope.core.result import Result, to_jsonable
from basinscope.core.store_paths import is_store_file
from basinscope.store.backends.documents import read_document, write_document
from basinscope.store.backends.files import DirectoryBackend, FileBackend
from basinscope.store.backends.payloads import (
    PartChecksum,
    decode_payload,
    delete_parts,
    encode_payload,
    read_parts,
    split_numeric_arrays,
    write_parts,
)
from basinscope.store.catalog import legacy
from basinscope.store.catalog.items import Origin

_FILE_NAME = re.compile(r"([a-z]+-[A-Za-z0-9_.-]+)\.(result|json)")


class _Document(BaseModel):
    origin: Origin
    data: list[PartChecksum]


@dataclass
class ResultFile:
    files: FileBackend
    key: str
    is_legacy: bool = False
    """Whether it is of formats 1 to 3, whose results are listed as outdated and can be deleted, but are never read."""

    @property
    def name(self) -> str:
        return f"{self.key}.{'json' if self.is_legacy else 'result'}"

    @cached_property
    def document(self) -> Any:
        """None if the file is absent."""
        return read_document(self.files, self.name)

    def read_origin(self) -> Origin:
        with self._translate_errors():
            return _Document.model_validate(self.document).origin

    def read_result(self) -> Result:
        with self._translate_errors():
            return _build_result(self.read_origin(), *decode_payload(self.read_parts()), self.key)

    def read_parts(self) -> dict[str, bytes]:
        """Verifies the document and the parts, unless `is_legacy`."""
        with self._translate_errors():
            checksums = [] if self.is_legacy else _Document.model_validate(self.document).data
        return read_parts(self.files, self.key, checksums)

    def copy_to(self, target: FileBackend) -> None:
        write_parts(target, self.key, self.read_parts())
        write_document(target, self.name, self.document)

    def delete(self) -> None:
        assert isinstance(self.files, DirectoryBackend)
        self.files.get_path(f"results/{self.name}").unlink(missing_ok=True)
        if not self.is_legacy:
            delete_parts(self.files, self.key)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedStoreError(f"results/{self.name} is corrupt") from error


def list_result_files(files: FileBackend) -> Iterator[ResultFile]:
    """A user's own file in `results/` is skipped, so that it is not reported as a corrupt result."""
    for name in files.list_names("results"):
        if (match := _FILE_NAME.fullmatch(name)) and not legacy.ITEM_FILE.fullmatch(name):
            file = ResultFile(files, match[1], is_legacy=match[2] == "json")
            with suppress(DamagedStoreError):
                if is_store_file(PurePath("results", name)) or file.document:
                    yield file


def write_result_file(
    files: DirectoryBackend, key: str, origin: Origin, result: Result, *, is_optional: bool = False
) -> Result:
    """Return `result` as it will be read. With `is_optional`, an `OSError` is ignored."""
    columns, column_lists = split_numeric_arrays({f"rows/{name}": result.rows[name] for name in result.rows})
    arrays, array_lists = split_numeric_arrays({f"arrays/{name}": np.asarray(a) for name, a in result.arrays.items()})
    values = {
        "summary": to_jsonable(result.summary),
        "columns": list(map(str, result.rows)),
        "float_columns": list(map(str, result.rows.select_dtypes("float"))),
        "arrays": list(map(str, result.arrays)),
        "lists": column_lists | array_lists,
    }
    parts, previous_checksums = encode_payload(columns | arrays, values), []
    with suppress(DamagedStoreError, OSError, ValueError):
        previous_checksums = _Document.model_validate(ResultFile(files, key).document).data
    try:
        write_parts(files, key, parts)
        write_document(files, f"{key}.result", _Document(origin=origin, data=list(parts)).model_dump())
    except OSError:
        with suppress(OSError):  # on a full disk, the parts must not keep their space
            delete_parts(files, key, previous_checksums)
        if not is_optional:
            raise
    else:
        if previous_checksums:  # otherwise any other parts may be those of a concurrent writer
            delete_parts(files, key, parts)
    return _build_result(origin, columns | arrays, values, key)


def _build_result(origin: Origin, arrays: dict[str, np.ndarray], values: dict[str, Any], key: str) -> Result:
    """Numbers become int64 or float64, and infinities become NaN, as in `--json`."""
    data = {name: _widen_array(array) for name, array in arrays.items()} | values["lists"]
    rows = pd.DataFrame({name: data[f"rows/{name}"] for name in values["columns"]})
    return Result(
        origin.method,
        rows.astype({name: float for name in values["float_columns"] if rows[name].dtype != float}),
        dict(values["summary"]),
        to_jsonable(origin.parameters),
        {name: np.asarray(data[f"arrays/{name}"]) for name in values["arrays"]},
        cache_key=key,
    )


def _widen_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f":
        return np.where(np.isfinite(array), array.astype(np.float64, copy=False), np.nan)
    return array.astype(bool if array.dtype.kind == "b" else np.int64)
