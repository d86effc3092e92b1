"""Chunks as Blosc frames, with a faster encoder for float32 values that were widened from half precision.

Blosc's byte shuffle stores byte 0 of every value in a block, then byte 1, and so on. The library runs one codec on all
four of these byte planes. In widened values the low planes are zero, the mantissa is incompressible, and the exponent
has few distinct values but few repeats, so a codec for each plane is over twice as fast. Any Blosc decodes it.
The frame format is in c-blosc's README_CHUNK_FORMAT.rst.
"""

import math
import struct
from compression import zstd
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numcodecs import Blosc, blosc

from basinscope.store.schema.nodes import Compressor

# Blosc's own thread pool is global and does not survive a fork. Chunks are processed in parallel instead.
blosc.use_threads = False

BLOSC_BLOCK_BYTES = 256 << 10  # twice as fast as Blosc's default on activations, and smaller
BLOSC_LEVEL = 1

# Format version, codec version, flags, item size, decoded size, block size and frame size.
_HEADER = struct.Struct("<4B3I")
_ZSTD_WITH_BYTE_SHUFFLE = 4 << 5 | 1
_MIN_PLANE_BYTES = 1 << 12  # Blosc does not split small blocks into planes
_MAX_PLANE_BYTES = 1 << 19
_MANTISSA_PLANE = 2
# A negative level only finds long repeats, such as padding. The smallest hash table leaves almost only Huffman coding.
_REPEAT_OPTIONS: dict[int, int] = {zstd.CompressionParameter.compression_level: -64}
_HUFFMAN_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.min_match: 7,
}

type FramePart = bytes | np.ndarray


def encode_frame(chunk: np.ndarray, compressor: Compressor) -> list[FramePart]:
    """Return the parts to concatenate. `chunk` must be C-contiguous and little-endian. Half precision is widened."""
    if chunk.dtype == np.float16:  # bfloat16 is the upper half of a float32, so it needs no copy
        chunk = chunk.astype("<f4")
    is_bfloat16 = chunk.dtype.name == "bfloat16"
    if compressor == "zstd" and (is_bfloat16 or chunk.dtype == "<f4") and chunk.size >= _MIN_PLANE_BYTES:
        block_count = math.gcd(chunk.size, 1 << ((chunk.size - 1) // _MAX_PLANE_BYTES).bit_length())
        blocks = chunk.view(f"<u{chunk.itemsize}").reshape(block_count, -1)
        used_bits = 0xFFFF0000 if is_bfloat16 else int(np.bitwise_or.reduce(blocks, axis=None))
        if not used_bits & 0xFF:
            return _encode_blocks(blocks, used_bits, _has_repeated_rows(chunk))
    codec = Blosc(compressor, BLOSC_LEVEL, Blosc.SHUFFLE, BLOSC_BLOCK_BYTES)
    return [codec.encode(chunk.astype("<f4") if is_bfloat16 else chunk)]


def decode_frame(frame: bytes, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Raises `ValueError` unless the header declares the size of `frame` and that of the array."""
    sizes = _HEADER.unpack_from(frame)[4::2] if len(frame) >= _HEADER.size else None
    if sizes != (math.prod(shape) * dtype.itemsize, len(frame)):
        raise ValueError("it declares another size")
    chunk = np.empty(shape, dtype)
    Blosc().decode(frame, chunk)
    return chunk


def _has_repeated_rows(chunk: np.ndarray) -> bool:
    """Whether a tenth of the rows start like another row, as padding and the states of a shared prefix do."""
    return len(set(map(np.ndarray.tobytes, chunk.reshape(len(chunk), -1)[:, :8]))) < 0.9 * len(chunk)


def _encode_blocks(blocks: np.ndarray, used_bits: int, has_repeats: bool) -> list[FramePart]:
    """`blocks` is `[block, value]`: the bits of float32 values, or their high halves. `used_bits` is their union."""
    encoded = [
        [part for index in range(4) for part in _encode_plane(block, index, used_bits, has_repeats)] for block in blocks
    ]
    sizes = [sum(map(len, parts)) for parts in encoded]
    *offsets, frame_size = accumulate(sizes, initial=_HEADER.size + 4 * len(blocks))
    header = _HEADER.pack(2, 1, _ZSTD_WITH_BYTE_SHUFFLE, 4, 4 * blocks.size, 4 * blocks.shape[1], frame_size)
    offset_table = struct.pack(f"<{len(offsets)}I", *offsets)
    return [header, offset_table, *(part for parts in encoded for part in parts)]


def _encode_plane(block: np.ndarray, index: int, used_bits: int, has_repeats: bool) -> tuple[bytes, FramePart]:
    """Return the size prefix and the stream of byte `index` of each float32 value."""
    stream: FramePart
    if not used_bits >> 8 * index & 0xFF:
        stream = _compress_zeros(len(block))
    else:
        stream = _extract_bytes(block, index - 4 + block.itemsize)
        if index != _MANTISSA_PLANE or has_repeats:
            options = _REPEAT_OPTIONS if index == _MANTISSA_PLANE else _HUFFMAN_OPTIONS
            compressed = zstd.compress(stream.data, options=options)
            if len(compressed) < len(stream):  # Blosc reads a stream of the plane's size as uncompressed
                stream = compressed
    return struct.pack("<I", len(stream)), stream


def _extract_bytes(values: np.ndarray, offset: int) -> np.ndarray:
    """Byte `offset` of each value. Truncating an unaligned view is vectorized, unlike a strided copy."""
    plane = np.empty(len(values), np.uint8)
    plane[:-1], plane[-1] = np.ndarray(len(values) - 1, values.dtype, values, offset), values[-1] >> 8 * offset & 0xFF
    return plane


@lru_cache(16)
def _compress_zeros(byte_count: int) -> bytes:
    return zstd.compress(bytes(byte_count))
