"""Checks that stores with the same options hold prompts that were rendered in the same way."""

from collections.abc import Sequence

from basinscope.core.errors import InputError
from basinscope.prompts.fields import FieldTemplate, uses_legacy_rendering
from basinscope.store.reader import StoreReader


def require_same_rendering(stores: Sequence[StoreReader]) -> None:
    """Releases up to 0.3.0 read fields differently, and included the prompt's first token in a span."""
    legacy_stores = [store for store in stores if uses_legacy_rendering(store.provenance)]
    if len(legacy_stores) in (0, len(stores)):
        return
    causes = [
        f"--{name}" for name in ("system", "prefill") if len({_parse_option(store, name) for store in stores}) > 1
    ]
    causes += [
        f"--tokens {choice}"
        for store in legacy_stores
        if store.manifest.token_count
        for choice, bounds in store.tokens.ranges.items()
        if ((bounds[:, 0] == 0) & (bounds[:, 1] > 1)).any()
        and all(choice in other.manifest.token_choices for other in stores)
    ]
    if causes:
        raise InputError(
            f"{legacy_stores[0].name} has an earlier release's rendering of {causes[0]}, so its vectors are not "
            "comparable with the others. Capture it again with --overwrite."
        )


def _parse_option(store: StoreReader, name: str) -> tuple[str, str]:
    """The option's literal text, and its text with each field's column in its place."""
    text, is_legacy = store.manifest.options.get(name) or "", uses_legacy_rendering(store.provenance)
    template = FieldTemplate.parse(f"--{name}", text, store.manifest.columns, is_legacy=is_legacy)
    parts = (part if isinstance(part, str) else part.name.casefold() for part in template.parts)
    return template.literal_text, "".join(parts)
