"""Encodes arrays for the page's JSON."""

import base64

import numpy as np
from numpy.typing import ArrayLike


def encode_array(values: ArrayLike, float_type: str = "Float32") -> dict[str, str]:
    """Return little-endian bytes in base64, with the name of the narrowest JavaScript typed array that holds them."""
    array, type_name = np.asarray(values), float_type
    if array.dtype.kind in "iu":
        magnitude = int(np.abs(array).max(initial=0))
        type_name = next(f"Int{bits}" for bits in (8, 16, 32) if magnitude < 2 ** (bits - 1))
    content = np.ascontiguousarray(array, np.dtype(type_name.lower()).newbyteorder("<")).tobytes()
    return {"typedArray": f"{type_name}Array", "base64": base64.b64encode(content).decode()}
