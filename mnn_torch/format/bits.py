"""Streams of 1- to 8-bit numbers, most significant bit first, padded only at the end."""

import numpy as np
from numpy.typing import NDArray


def packed_size(count: int, width: int) -> int:
    return -(-count * width // 8)


def unpack(data: NDArray[np.uint8], count: int, width: int) -> NDArray[np.uint8]:
    """The first ``count`` numbers of ``data``.

    >>> unpack(np.array([0b101_011_11, 0b1_0000000], np.uint8), 3, 3).tolist()
    [5, 3, 7]
    """
    if width == 8:
        return data[:count]
    # Every `width` bytes hold eight numbers at the same bit positions, so eight passes do it all.
    rows = np.zeros((-(-count // 8), width), np.uint8)
    rows.reshape(-1)[: data.size] = data
    numbers = np.zeros((len(rows), 8), np.uint8)
    for column in range(8 if width else 0):
        byte, skipped = divmod(column * width, 8)
        top = rows[:, byte] << skipped
        if skipped + width > 8:
            top |= rows[:, byte + 1] >> (8 - skipped)
        numbers[:, column] = top >> (8 - width)
    return numbers.reshape(-1)[:count]


def pack(numbers: NDArray[np.uint8], width: int) -> bytes:
    """The inverse of :func:`unpack`."""
    if width == 8:
        return numbers.tobytes()
    return np.packbits(np.unpackbits(numbers[:, None] << np.uint8(8 - width), axis=1, count=width)).tobytes()
