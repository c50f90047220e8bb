"""Arrays that follow a rule, which training would have destroyed. Large ones are judged by a sample."""

import functools

import numpy as np

_LINES, _SHORTEST, _LENGTH, _LONGEST = 9, 8, 256, 2**20


def is_table(values: np.ndarray) -> bool:
    """Whether these are bins, frequencies, a window, a Fourier or position basis, or a bank of bands.

    >>> is_table(np.arange(8.0)), is_table(np.hanning(64)), is_table(np.random.default_rng(0).random(64))
    (True, True, False)
    """
    x = values.squeeze()
    if x.size < 3:
        return False
    if x.ndim == 1:
        return len(x) <= _LONGEST and _is_curve(x.astype(np.float64))
    rows = x.reshape(len(x), -1)
    long = [m for m in (rows, rows.T) if m.shape[1] >= _SHORTEST]
    return _only_selects(rows) or any(_are_waves(m[_spread(len(m)), :_LENGTH]) or _are_bands(m) for m in long)


def is_filter(weight: np.ndarray) -> bool:
    """Whether a convolution's weight is a table, or copies, sums, interpolates, blurs or finds edges."""
    if weight.size > 1 and _only_selects(weight.reshape(len(weight), -1)):
        return True
    return (weight.ndim > 2 and _are_regular(weight.reshape(-1, weight[0, 0].size))) or is_table(weight)


def is_grid(values: np.ndarray) -> bool:
    """Whether an array repeats a few numbers again and again, as anchors and coordinates do."""
    flat = np.ascontiguousarray(values.flat[:4096], np.float32)
    # Weights that were rounded to 16 bits repeat too.
    precise = (flat.view(np.uint32) & 0x1FFF).any()
    levels = np.unique(flat)
    return bool(precise) and 1 < len(levels) <= min(len(flat) // 4, 4 * len(flat) ** 0.5) and _recurs(flat)


def _recurs(flat: np.ndarray) -> bool:
    """Whether the repeats keep a distance, which those of weights that were once integers do not."""
    usual = np.mean(flat == np.random.default_rng(0).permutation(flat))
    return any(np.mean(flat[lag:] == flat[:-lag]) > 0.2 + usual for lag in range(1, min(len(flat) // 2, 257)))


def _is_curve(x: np.ndarray) -> bool:
    count, span, steps = len(x), np.ptp(x), np.diff(x)
    if not 0 < span < np.inf:
        return False
    # The more numbers there are, the less likely a near miss is chance, and bins may be stored in few bits.
    allowed = 0.04 if count >= 8 else 1e-3 if count > 3 else 1e-5
    if np.abs(x - np.linspace(x[0], x[-1], count)).max() <= allowed * span:
        return True
    if count < 8:
        return bool((x > 0).all() and np.ptp(np.diff(np.log(x))) <= 1e-4 * np.ptp(np.log(x)))
    one_way = (steps >= 0).all() or (steps <= 0).all()
    mirrored = any(np.abs(part - part[::-1]).max() <= 1e-4 * span for part in (x, x[1:]))
    varied = len(np.unique(x)) >= 4
    return bool(varied and ((one_way and count >= 10) or mirrored or _are_waves(x[None, :_LENGTH])))


@functools.lru_cache
def _spread(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, _LINES).astype(int))


@np.errstate(all="ignore")
def _are_waves(lines: np.ndarray) -> bool:
    """In a sinusoid, a ramp or a geometric series, a number's neighbours sum to a fixed multiple of it."""
    lines = lines.astype(np.float64)
    before, middle, after = lines[:, :-2], lines[:, 1:-1], lines[:, 2:]
    ratios = np.sort((before + after) / middle, axis=1)  # NaN comes last.
    multiple = ratios[np.arange(len(ratios)), (ratios == ratios).sum(1) // 2, None]
    change = np.abs(middle - before) + np.abs(after - middle)
    fits = (np.abs(before + after - multiple * middle) < 0.02 * change).sum(1) / middle.shape[1]
    return bool(np.count_nonzero(fits >= 0.8) / len(fits) >= 0.4)


def _has_negative(row: np.ndarray) -> bool:
    """Learned weights show one among the first few, which Python finds sooner than NumPy starts."""
    return any(x < 0 for x in row[:8].tolist()) or bool((row < 0).any())


def _only_selects(rows: np.ndarray) -> bool:
    """Whether all that is not zero is one positive number."""
    if _has_negative(rows[0]) or len(np.unique(rows[0])) > 2:
        return False
    top = rows.max()
    return bool(top > 0 and ((rows == top) | (rows == 0)).all())


def _are_bands(rows: np.ndarray) -> bool:
    """Whether each row is one positive stretch, further along than the last, as in a mel filter bank."""
    if _has_negative(rows[0]) or (rows < 0).any():
        return False
    filled = rows > 1e-6 * rows.max()
    filled = filled[filled.any(1)]
    starts, ends = filled.argmax(1), rows.shape[1] - filled[:, ::-1].argmax(1)
    stretches = len(filled) >= 4 and (filled.sum(1) == ends - starts).all() and filled.mean() <= 0.5
    return bool(stretches and (np.diff(starts) >= 0).all())


def _are_regular(kernels: np.ndarray) -> bool:
    """Whether the kernels that are not empty are all one, or each is its own mirror image but for sign."""
    if kernels.shape[1] < 2:
        return False
    for part in (kernels[:64], kernels):  # Learned ones fail on the first few.
        error = 1e-6 * np.abs(part).max()
        part = part[(np.abs(part) > error).any(1)]
        even, odd = (np.abs(part + sign * part[:, ::-1]).max(1, initial=0) <= error for sign in (-1, 1))
        if not (even | odd).all() and not (len(part) > 1 and (part == part[0]).all()):
            return False
    # A 1x1 kernel that was padded with zeros is symmetric, whatever it has learned.
    return bool(len(part) and ((np.abs(part) > error).sum(1) > 1).any())
