"""Searching for the scale and the offset that round some weights best, with no data to go by."""

import numpy as np

from .decode import Codes
from .schema.record import FloatArray

_SLAB = 2**16
"""Weights that are worked on together, so that they stay in cache."""
_WORK = 2**24
_TRIES = 4, 64
_POLISH = 2
_MOST_TAPS = 81


def candidate_ends(count: int, bits: int, outward: float = 1 / 6) -> FloatArray:
    """Pairs of shares to cut from the two ends of a range. The first cuts nothing; the others scatter evenly.

    The part ``outward`` of them are negative, and widen the range.
    """
    index = np.arange(count)[:, None]
    spread = 0.96 * 2 ** (-bits / 2) * (index > 0)
    return (spread * (index * np.array([0.75488, 0.56984]) % 1 - outward)).astype(np.float32)


def searched(rows: FloatArray, bits: int, kernel: tuple[int, int]) -> Codes:
    """Integers with a scale and an offset for each row. A row holds whole kernels of finite weights.

    A layer's inputs tend to rise and fall together, neighbouring pixels most of all. So a row's errors sum to
    zero, and each tap of a kernel makes up for those before it. The errors are also uncorrelated with the
    weights: least squares would shrink every layer a little, and that compounds.
    """
    tries, half = int(np.clip(_WORK // max(rows.size, 1), *_TRIES)), 2 ** (bits - 1)
    taps = kernel[0] * kernel[1]
    is_whole = 1 < taps <= _MOST_TAPS and rows.shape[1] % taps == 0
    mixing = _mixing(*kernel, rows.shape[1] == 3 * taps) if is_whole else np.ones((1, 1), np.float32)
    q, scale, offset = np.empty(rows.shape, np.int8), *np.empty((2, len(rows)), np.float32)
    step = max(_SLAB // rows.shape[1], 1)
    for part in (slice(start, start + step) for start in range(0, len(rows), step)):
        codes, scale[part], offset[part] = _search(rows[part], bits, tries, mixing)
        q[part] = codes - half
    return Codes(q.reshape(-1), scale, offset + half * scale, bits, True)


def _mixing(height: int, width: int, colours: bool) -> FloatArray:
    """An upper triangle T, for which T @ T.T is a typical correlation between the pixels under a kernel."""
    y, x = np.divmod(np.arange(height * width), width)
    distance = np.hypot(y - y[:, None], x - x[:, None])
    correlation = 0.05 * (distance == 0) + 0.45 * 0.7**distance + 0.5
    if colours:  # Three channels are nearly always red, green and blue, which are much alike.
        correlation = np.kron(0.15 * np.eye(3) + 0.85, correlation)
    return np.linalg.cholesky(correlation[::-1, ::-1])[::-1, ::-1].astype(np.float32)


@np.errstate(all="ignore")
def _search(rows: FloatArray, bits: int, tries: int, mixing: FloatArray) -> tuple[FloatArray, ...]:
    taps, carried = len(mixing), mixing / mixing.diagonal()
    top, length = np.float32(2**bits - 1), np.float32(rows.shape[1])
    least = rows.min(1)
    unit = rows.max(1) / top - least / top
    steps = np.nan_to_num(rows / unit[:, None] - (least / unit)[:, None], False, 0, 0, 0)
    centre = steps.mean(1)
    steps -= centre[:, None]
    spread = np.einsum("ij,ij->i", steps, steps)

    def rounded(factor: FloatArray | np.float32, shift: FloatArray) -> FloatArray:
        q = steps * np.reshape(factor, (-1, 1))
        q += shift[:, None]
        if taps == 1:
            return np.clip(np.rint(q, out=q), 0, top, out=q)
        errors = q.reshape(-1, taps).T.copy()
        for tap, wanted in enumerate(errors):
            code = np.clip(np.rint(wanted + carried[:tap, tap] @ errors[:tap]), 0, top)
            q.reshape(-1, taps)[:, tap] = code
            wanted -= code
        return q

    def fit(q: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The error of these codes, and the factor and the shift that lead from the weights to them."""
        mean = q.sum(1) / length
        factor = np.einsum("ij,ij->i", q, steps) / spread
        q -= mean[:, None]
        q -= steps * factor[:, None]
        q = q if taps == 1 else (q.reshape(-1, taps) @ mixing).reshape(q.shape)
        return np.einsum("ij,ij->i", q, q) / factor**2, factor, mean

    # The error, the setting that gave the codes, and the one that fits them.
    best = np.stack([np.full_like(unit, np.inf), *[np.ones_like(unit), centre] * 2])
    for index, (low, high) in enumerate(candidate_ends(tries + _POLISH, bits)):
        factor = np.full_like(unit, 1 / (1 - low - high))
        setting = (factor, (centre - top * low) * factor) if index < tries else (best[3], best[4])
        error, *fitted = fit(rounded(*setting))
        best = np.where(error < best[0] * 0.999 - 1e-6, np.stack([error, *setting, *fitted]), best)
    scale = unit / best[3]
    return rounded(best[1], best[2]), scale, least + centre * unit - best[4] * scale
