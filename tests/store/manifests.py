"""Edits a store's manifest."""

import json

from basinscope.store.schema.checksums import add_checksum, verify_checksum


def update_manifest(store_path, **fields):
    """Replace `fields`, and recompute the manifest's checksum."""
    root = json.loads((store_path / "zarr.json").read_text())
    root["attributes"]["basinscope"] = add_checksum({**verify_checksum(root["attributes"]["basinscope"]), **fields})
    (store_path / "zarr.json").write_text(json.dumps(root))
