"""Arrays that follow a rule, which training would have destroyed. Large ones are judged by a sample."""

import functools
import math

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
    if any(_are_waves(m[:, :_LENGTH] if len(m) <= _LINES else m[_spread(len(m)), :_LENGTH]) for m in long):
        return True
    return not _has_negative(rows[0]) and (_only_selects(rows) or any(map(_are_bands, long)))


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
    return bool(precise) and 1 < _levels(flat) <= min(len(flat) // 4, 4 * len(flat) ** 0.5) and _recurs(flat)


def _levels(x: np.ndarray) -> int:
    """How many numbers differ. The first ``np.unique`` of a process takes 15 ms, to import masked arrays."""
    ordered = np.sort(x)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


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
    varied = _levels(x) >= 4
    return bool(varied and ((one_way and count >= 10) or mirrored or _are_waves(x[None, :_LENGTH])))


@functools.lru_cache
def _spread(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, _LINES).astype(int)


@np.errstate(all="ignore")
def _are_waves(lines: np.ndarray) -> bool:
    """In a sinusoid, a ramp or a geometric series, a number's neighbours sum to a fixed multiple of it."""
    x = lines.T.astype(np.float64, order="C")  # A line in each column, so that every slice is contiguous.
    middle, sums, steps = x[1:-1], x[:-2] + x[2:], np.abs(x[1:] - x[:-1])
    ratios = sums / middle
    ratios.sort(0)  # NaN comes last.
    multiple = ratios[len(ratios) // 2]
    if math.isnan(sum(ratios[-1].tolist())):
        multiple = ratios[(ratios == ratios).sum(0) // 2, np.arange(len(lines))]
    fits = np.abs(sums - multiple * middle) < 0.02 * (steps[1:] + steps[:-1])
    if np.count_nonzero(fits) < 0.3 * fits.size:  # Too few for any spread over the lines.
        return False
    return bool((fits.mean(0) >= 0.8).mean() >= 0.4)


def _has_negative(row: np.ndarray) -> bool:
    """Learned weights show one among the first few, which Python finds sooner than NumPy starts."""
    return min(row[:8].tolist()) < 0 or bool((row < 0).any())


def _only_selects(rows: np.ndarray) -> bool:
    """Whether all that is not zero is one positive number."""
    if _has_negative(rows[0]) or _levels(rows[0]) > 2:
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


def _start_unevenly(kernels: np.ndarray) -> bool:
    """Whether the corners of the first two kernels already rule both out, as those of learned ones do."""
    if len(kernels) < 2:
        return False
    first, last, other = kernels.item(0, 0), kernels.item(0, -1), kernels.item(1, 0)
    error = 1e-6 * float(np.abs(kernels[:64]).max())
    return first != other and min(abs(other), abs(abs(first) - abs(last))) > 2 * error


def _are_regular(kernels: np.ndarray) -> bool:
    """Whether the kernels that are not empty are all one, or each is its own mirror image but for sign."""
    if kernels.shape[1] < 2 or _start_unevenly(kernels):
        return False
    for part in (kernels[:64], kernels):  # Learned ones fail on the first few.
        error = 1e-6 * np.abs(part).max()
        part = part[(np.abs(part) > error).any(1)]
        even, odd = (np.abs(part + sign * part[:, ::-1]).max(1, initial=0) <= error for sign in (-1, 1))
        if not (even | odd).all() and not (len(part) > 1 and (part == part[0]).all()):
            return False
    # A 1x1 kernel that was padded with zeros is symmetric, whatever it has learned.
    return bool(len(part) and ((np.abs(part) > error).sum(1) > 1).any())
