"""An in-memory download target with a size limit."""

from io import BytesIO
from typing import Any


class BoundedBuffer(BytesIO):
    """Raises `error` instead of growing past `max_bytes`."""

    def __init__(self, max_bytes: int, error: Exception) -> None:
        super().__init__()
        self._max_bytes, self._error = max_bytes, error

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._max_bytes:
            raise self._error
        return super().write(data)
