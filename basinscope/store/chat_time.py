"""The time at which a store's prompts were rendered, for chat templates that use the current time."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from basinscope.core.errors import DamagedStoreError
from basinscope.store.reader import StoreReader

_SAMPLE_SIZE = 16


def get_chat_time(store: StoreReader, infer_time: Callable[[list[str]], datetime | None]) -> datetime | None:
    """Formats 1 and 2 store no time, so there `infer_time` reads it from rendered prompts of the first capture."""
    manifest = store.manifest
    if manifest.chat_time:
        return datetime.fromisoformat(manifest.chat_time)
    first_capture_count = [*manifest.additions, manifest.prompts][1]
    with suppress(DamagedStoreError):
        return infer_time(store.read_table("tokens/text")[: min(first_capture_count, _SAMPLE_SIZE)].tolist())
    return None
