"""Loading and training SAEs, and encoding a store with them."""

import os
from typing import TYPE_CHECKING

from basinscope.model import require_model_extra

if TYPE_CHECKING:
    from basinscope.sae.files import SaeFiles


def find_sae(name: str | os.PathLike[str]) -> SaeFiles:
    with require_model_extra():
        from basinscope.sae.files import SaeFiles
    return SaeFiles(name)
