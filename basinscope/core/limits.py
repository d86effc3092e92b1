"""Size limits of prompt files and archives, and the memory limit. docs/format.md lists them."""

from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from basinscope.core.errors import BasinscopeError

MAX_PROMPTS = 100_000_000
MAX_TOKENS = 20_000_000_000
MAX_WIDTH = 65_536
MAX_FEATURES = 1 << 24
MAX_LAYER = 4_095
MAX_STEPS = 4_096
MAX_COLUMNS = 1_000
MAX_WINDOW_ROWS = 256
MAX_METADATA_BYTES = 4 << 20
MAX_FILE_BYTES = 256 << 20
MAX_PROMPT_FILE_BYTES = 2 << 30
MAX_CELL_CHARACTERS = 10_000_000

_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """The bytes of main memory that this process may use: the machine's, or its cgroup's limit if that is lower."""
    return min([psutil.virtual_memory().total, *_read_cgroup_limits()])


@cache
def _read_cgroup_limits() -> list[int]:
    byte_counts = []
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # cgroup v1 or v2
        relative_group = PurePosixPath(group.lstrip("/"))
        for ancestor in relative_group, *relative_group.parents:
            with suppress(OSError, ValueError):  # the group is not mounted here, or its limit is "max"
                byte_counts.append(int((_CGROUP_ROOT / mount / ancestor / name).read_text()))
    return byte_counts


def require_memory(byte_count: int, purpose: str, advice: str = "Select fewer prompts with --where") -> None:
    if byte_count > (memory := get_memory_limit()):
        raise BasinscopeError(
            f"{purpose} needs {byte_count / 1e9:,.1f} GB, and this machine has {memory / 1e9:.1f} GB. "
            f"{advice}, or use a larger machine."
        )
