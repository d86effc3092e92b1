"""`info`: describes a store from its manifest and its first prompt."""

from copy import deepcopy

import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.layers import format_layers, get_hook_name
from basinscope.core.result import Result
from basinscope.store.codes import are_codes_current
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.schema.tokens import TokenTable

_MAX_CONTEXT_CHARACTERS = 800


@document_parameters
def info(store: StoreLike) -> Result:
    """Describe a store, which may be partial.

    Returns
    -------
    Result
        One row per array of vectors, with the columns `layer`, `tokens`, `site` (the hook name) and `prompts` (the
        number committed). The summary has the sizes, `complete`, `sites`, `columns`, `directions`, `codes`, the
        provenance, and for each token choice an example that marks the tokens that were read.

    Examples
    --------
    >>> basinscope.info("run.zarr").summary["layers"]
    """
    reader = open_store(store, allow_partial=True)
    manifest = reader.manifest
    rows = pd.DataFrame(
        {
            "layer": key.layer,
            "tokens": key.tokens,
            "site": get_hook_name(key.layer, key.site),
            "prompts": reader.get_committed_prompts(key),
        }
        for key in manifest.activation_keys
    )
    committed_count = min(map(reader.get_committed_prompts, manifest.array_keys))
    with reader.explain_corruption():
        for spec in manifest.get_table_specs()["prompts/id"], manifest.get_array_spec(manifest.activation_keys[0]):
            reader.container.check_node(spec, may_be_longer=not reader.finished)
        examples = _format_token_examples(reader) if manifest.token_count else {}
    summary = {
        "store": reader.name,
        "format": manifest.format,
        "complete": committed_count == manifest.prompts,
        "prompts": manifest.prompts,
        "committed_prompts": committed_count,
        "tokens": manifest.token_count or None,
        "width": manifest.width,
        "layers": format_layers(manifest.layers),
        "default_layer": reader.resolve_activation_key(None, None, None).layer,
        "sites": manifest.sites,
        **({"heads": manifest.heads.count} if manifest.heads else {}),
        "token_choices": manifest.token_choices,
        "generated": manifest.generated and str(manifest.generated),
        "columns": list(dict.fromkeys([*manifest.captured_columns, *reader.catalog.list_column_names()])),
        "windows": manifest.window_count,
        "directions": reader.catalog.list_direction_names(),
        "codes": [{**codes.describe(), "current": are_codes_current(reader, codes)} for codes in manifest.codes],
    }
    details = {**manifest.provenance, "options": manifest.options, **examples}
    if manifest.target_column:
        details["target_column"] = manifest.target_column
    if manifest.chat_time:
        details["chat_time"] = manifest.chat_time
    summary |= {name: value for name, value in details.items() if name not in summary}
    notes = [warning for codes in manifest.codes for warning in codes.get_warnings()]
    notes += manifest.get_warnings("mean")
    if not summary["complete"]:
        notes.append(f"Partial: {committed_count:,} of {manifest.prompts:,} prompts. Run the capture again to finish.")
    return Result("info", rows, deepcopy({**summary, "notes": notes}))


def _format_token_examples(store: StoreReader) -> dict[str, str]:
    """For each token choice, the first prompt's rendered text with ⟦brackets⟧ around the tokens that were read."""
    manifest, specs = store.manifest, store.manifest.get_table_specs()
    length = int(store.read_array(specs["tokens/offsets"], 0, 2)[1])
    row_counts = {"tokens/ids": length, "tokens/ends": length, "tokens/offsets": 2}
    tokens = TokenTable.from_arrays(
        lambda path: store.read_array(specs[path], 0, row_counts.get(path, 1)), manifest.token_choices
    )
    examples = {}
    for choice in manifest.token_choices:
        if choice == "generated" and not store.finished:
            continue
        ((text, start, stop),) = store.read_marked_texts(choice, [0], tokens)
        before = (
            text[:start] if start <= _MAX_CONTEXT_CHARACTERS else f"…{text[start - _MAX_CONTEXT_CHARACTERS : start]}"
        )
        examples[f"example_{choice}"] = f"{before}⟦{text[start:stop]}⟧{text[stop:]}" if stop else text
    return examples
