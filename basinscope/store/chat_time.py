"""The time at which a store's prompts were rendered, for chat templates that use the current time."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime

from basinscope.core.errors import DamagedStoreError
from basinscope.store.reader import StoreReader

_SAMPLE_SIZE = 16
_CLOCK_CALL = re.compile(r"""strftime_now\s*\(\s*(?:["']([^"']+)["']\s*\))?""")


def get_chat_time(store: StoreReader, infer_time: Callable[[list[str]], datetime | None]) -> datetime | None:
    """Formats 1 and 2 store no time, so there `infer_time` reads it from rendered prompts of the first capture."""
    manifest = store.manifest
    if manifest.chat_time:
        return datetime.fromisoformat(manifest.chat_time)
    first_capture_count = [*manifest.additions, manifest.prompts][1]
    with suppress(DamagedStoreError):
        return infer_time(store.read_table("tokens/text")[: min(first_capture_count, _SAMPLE_SIZE)].tolist())
    return None


def have_same_chat_time(stores: Sequence[StoreReader]) -> bool:
    """Whether the times agree as far as the prompts show them, such as to the day. The stores share one template."""
    times = [store.manifest.chat_time for store in stores]
    if len(set(times)) == 1:
        return True
    time_formats = set(_CLOCK_CALL.findall(_join_templates(stores[0])))
    if not time_formats or "" in time_formats:  # the template computes the format
        return False
    for time_format in time_formats:
        values = [time and datetime.fromisoformat(time).strftime(time_format).casefold() for time in times]
        if len(set(values)) > 1 and any(
            value in text.casefold()
            for store, value in zip(stores, values, strict=True)
            if value
            for text in store.read_table("tokens/text")
        ):
            return False
    return True


def _join_templates(store: StoreReader) -> str:
    """The model's chat templates, and the one given as an option."""
    templates = store.provenance.get("chat_template")
    option = (store.manifest.options.get("chat_options") or {}).get("chat_template")
    return "\n".join(map(str, [option, *(templates.values() if isinstance(templates, dict) else [templates])]))
