"""The user's cache and data directories."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def get_cache_directory() -> Path:
    """For results of read-only stores, unpacked HDF5 files and converted SAEs."""
    return Path(os.environ.get("BASINSCOPE_CACHE") or user_cache_path("basinscope"))


def get_data_directory() -> Path:
    """For data that cannot be recomputed, such as a read-only store's directions."""
    return Path(os.environ.get("BASINSCOPE_CACHE") or user_data_path("basinscope"))
