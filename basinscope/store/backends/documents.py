"""The JSON documents under a store's `results/`, each with its own checksum."""

import json
from typing import Any

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError
from basinscope.store.backends.files import FileBackend
from basinscope.store.schema.checksums import add_checksum, verify_checksum


def read_document(files: FileBackend, name: str) -> dict[str, Any] | None:
    content = files.read(f"results/{name}", limits.MAX_FILE_BYTES)
    return None if content is None else parse_document(content, name)


def parse_document(content: bytes, name: str) -> dict[str, Any]:
    try:
        return verify_checksum(json.loads(content))
    except (RecursionError, TypeError, ValueError) as error:
        raise DamagedStoreError(f"results/{name} is corrupt") from error


def write_document(files: FileBackend, name: str, document: dict[str, Any]) -> None:
    files.write(f"results/{name}", json.dumps(add_checksum(document), separators=(",", ":")).encode())
