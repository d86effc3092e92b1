"""The Blosc frames of half-precision values, against the library's decoder."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numcodecs import Blosc

from basinscope.store.backends.blosc_frames import encode_frame


def encode(chunk):
    return b"".join(encode_frame(chunk, "zstd"))


def truncate_to_bfloat16(values):
    return (values.astype("<f4").view("<u4") & 0xFFFF_0000).view("<f4")


def draw_random_bits(rng, shape, mask):
    return (rng.integers(1 << 32, size=shape, dtype=np.uint32) & mask).view("<f4")


@pytest.mark.parametrize("shape", [(1, 1), (2, 127), (1, 4_096), (3, 4_099), (8, 3, 577), (256, 5_376), (1, 600_001)])
@pytest.mark.parametrize("mask", [0, 0xFFFF_0000, 0xFFFF_E000, 0xFFFF_FF00, 0xFF00_0000, 0x0001_0000, 0xFFFF_FFFF])
def test_the_library_decodes_every_bit(shape, mask):
    chunk = draw_random_bits(np.random.default_rng([mask, *shape]), shape, mask)
    assert Blosc().decode(encode(chunk)) == chunk.tobytes()


@pytest.mark.parametrize("shape", [(1, 1), (3, 4_099), (256, 5_376)])
def test_bfloat16_is_decoded_as_float32(shape):
    values = draw_random_bits(np.random.default_rng(shape), shape, 0xFFFF_0000)
    chunk = (values.view("<u4") >> 16).astype(np.uint16).view(bfloat16)
    assert Blosc().decode(encode(chunk)) == values.tobytes()


def test_one_value_with_more_precision_is_preserved():
    chunk = truncate_to_bfloat16(np.random.default_rng(0).normal(size=(256, 4_096)))
    for bit in range(16):
        changed = chunk.copy()
        changed.view("<u4")[-1, -1] |= 1 << bit
        assert Blosc().decode(encode(changed)) == changed.tobytes()


def test_frames_are_as_small_as_the_library_makes_them_and_padding_is_free():
    chunk = truncate_to_bfloat16(np.random.default_rng(0).normal(size=(256, 4_096)))
    size = len(encode(chunk))
    assert size < len(Blosc("zstd", 1, Blosc.SHUFFLE, 256 << 10).encode(chunk)) < 1.4 * chunk.size
    chunk[16:] = np.nan
    assert len(encode(chunk)) < 1.1 * size / 16
