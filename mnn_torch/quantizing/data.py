"""From whatever a user calibrates with to a bounded, checked set of samples."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..checking.metrics import relative_error
from ..checking.signature import for_inference
from ..format.errors import MNNError
from ..graph.specs import TensorSpec
from ..model.inputs import InputError, describe, prepare
from ..model.module import Model
from ..support.internals import tree_leaves

Sample = tuple[Tensor, ...]
"""The arguments of one call."""

FAILURES = (MNNError, RuntimeError, ValueError, IndexError)
_HELD_OUT = 8
_CHUNKS = 8
_CHUNK_BYTES = 2**22


def peek(calibration: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """The first batch, and an iterator over all of them. A lone tensor is one batch."""
    batches = iter([calibration] if isinstance(calibration, Tensor | np.ndarray | Mapping) else calibration)
    for first in batches:
        return first, itertools.chain([first], batches)
    raise InputError("the calibration data is empty")


def example_for(module: nn.Module, batch: Any) -> Sample:
    """Arguments to trace a torch module with: one sample of ``batch``, without its labels."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    declared = inspect.signature(module.forward).parameters.values()
    names = [x.name for x in declared if x.kind in kinds]
    needed = [x.name for x in declared if x.kind in kinds and x.default is x.empty]
    if isinstance(batch, Mapping):
        needed = list(itertools.takewhile(batch.__contains__, names)) or needed or names[:1]
    inputs = _arguments(batch, needed or names[:1] or None, torch.empty(0, dtype=torch.float32, device="cpu"))
    _check_values(inputs, [f"argument {i}" for i in range(len(inputs))])
    with for_inference(module) as plain:
        if _count(inputs) > 1 and _runs(plain, first := next(_rows(inputs))):
            pair = tuple(x[:2] for x in inputs)
            inputs = first if _agree(plain, pair) or not _runs(plain, inputs) else inputs
        _check_runs(plain, inputs)
    return inputs


def samples_of(model: Model, batches: Iterable[Any]) -> Iterator[Sample]:
    """Each sample of each batch, checked and on the model's device."""
    specs, split = model.input_specs, None
    seen: set[tuple[torch.Size, ...]] = set()
    for index, batch in enumerate(batches):
        try:
            given = _arguments(batch, [spec.name for spec in specs], model._anchor)
            _check_values(given, [f"input {describe(spec)}" for spec in specs])
            for inputs in _with_ranks(given, specs):
                inputs = tuple(prepare(specs, inputs, torch.float32))
                if split is None and _count(inputs) > 1:
                    split = _is_batch(model, inputs)
                for sample in _rows(inputs) if split and _count(inputs) > 1 else [inputs]:
                    if (shapes := tuple(x.shape for x in sample)) not in seen:
                        seen.add(shapes)
                        _check_runs(model, sample)
                    yield sample
        except InputError as error:
            raise InputError(f"calibration batch {index}: {error}") from error


def keep(samples: Iterable[Sample], limit: int) -> tuple[list[Sample], int]:
    """At most ``limit`` samples, each as likely as any other, in random order; and how many there were."""
    chance, kept, count = random.Random(0), list[Sample](), 0
    for count, sample in enumerate(samples, 1):
        if (place := count - 1 if count <= limit else chance.randrange(count)) < limit:
            # A copy: a view would keep its whole batch alive, and a loader may reuse its buffer.
            kept[place : place + 1] = [tuple(x.clone() for x in sample)]
    chance.shuffle(kept)
    return kept, count


def set_aside(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The samples to fit to, and those that only measure the result. Very few are too precious to spare."""
    count = round(len(samples) / _HELD_OUT)
    return samples[count:], samples[:count]


def in_chunks(run: Callable[..., Any], samples: list[Sample], sample_bytes: int) -> list[Sample]:
    """Small samples joined into a few batches, if ``run`` treats those as it treats the samples."""
    size = min(len(samples) // _CHUNKS, _CHUNK_BYTES // max(sample_bytes, 1))
    alike = len({tuple(x.shape for x in sample) for sample in samples}) == 1
    if size < 2 or not alike or _count(samples[0]) != 1 or not _agree(run, _joined(samples[:size])):
        return samples
    return [_joined(samples[i : i + size]) for i in range(0, len(samples), size)]


def _arguments(batch: Any, names: Sequence[str] | None, like: Tensor) -> Sample:
    if isinstance(batch, Mapping):
        if names is None or not batch.keys() >= set(names):
            raise InputError(f"expected the keys {list(names or ())}, got {list(batch)}")
        batch = [batch[name] for name in names]
    items = list(batch) if isinstance(batch, tuple | list) else [batch]
    if names is not None and len(items) < len(names):
        raise InputError(f"expected {len(names)} inputs ({', '.join(names)}), got {len(items)}")
    tensors = []
    for item in items[: None if names is None else len(names)]:
        if not isinstance(item, Tensor | np.ndarray):
            raise InputError(f"expected tensors or arrays, got {type(item).__name__}")
        x = item.detach() if isinstance(item, Tensor) else torch.from_numpy(np.array(item))
        tensors.append(x.to(like) if x.is_floating_point() else x.to(like.device))
    return tuple(tensors)


def _check_values(inputs: Sample, labels: Sequence[str]) -> None:
    for x, label in zip(inputs, labels, strict=True):
        if x.is_floating_point() and not x.isfinite().all():
            raise InputError(f"{label} is not finite: it holds NaN or infinity")
    if inputs and not any(x.numel() for x in inputs):
        raise InputError(f"{labels[0]} is empty, with the shape {list(inputs[0].shape)}")


def _with_ranks(inputs: Sample, specs: Sequence[TensorSpec]) -> Iterable[Sample]:
    """A dataset's items lack the batch axis, and a loader adds a second one to items that have it."""
    pairs = list(zip(inputs, specs, strict=True))
    if all(spec.shape[:1] in ((1,), (-1,)) and _fits(x.shape, spec.shape[1:]) for x, spec in pairs):
        return [tuple(x[None] for x in inputs)]
    if _count(inputs) and all(_fits(x.shape[1:], spec.shape) for x, spec in pairs):
        return zip(*inputs, strict=True)
    return [inputs]


def _fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(d in (-1, n) for n, d in zip(shape, declared, strict=True))


def _count(inputs: Sample) -> int:
    """The length of the first axis, if all inputs agree on it, and otherwise 0."""
    lengths = {len(x) if x.ndim else 0 for x in inputs}
    return lengths.pop() if len(lengths) == 1 else 0


def _rows(inputs: Sample) -> Iterator[Sample]:
    return zip(*(x.split(1) for x in inputs), strict=True)


def _joined(samples: Sequence[Sample]) -> Sample:
    return tuple(map(torch.cat, zip(*samples, strict=True)))


def _is_batch(model: Model, inputs: Sample) -> bool:
    """Whether the first axis counts samples, and not steps of time or rows of one matrix."""
    declared = {spec.shape[0] for spec in model.input_specs}
    return declared == {1} or (declared <= {1, -1} and _agree(model, tuple(x[:2] for x in inputs)))


def _agree(run: Callable[..., Any], batch: Sample) -> bool:
    """Whether a batch gives the results of its first and last rows at its two ends."""
    try:
        whole = tree_leaves(run(*(x.clone() for x in batch)))
        first, last = (tree_leaves(run(*(x[i][None].clone() for x in batch))) for i in (0, -1))
        return all(
            len(y) == len(a) * len(batch[0])
            and relative_error(torch.cat([y[: len(a)], y[-len(b) :]]), torch.cat([a, b])) < 1e-3
            for y, a, b in zip(whole, first, last, strict=True)
        )
    except (*FAILURES, TypeError, AttributeError):
        return False


def _runs(module: nn.Module, sample: Sample) -> bool:
    try:
        _check_runs(module, sample)
    except InputError:
        return False
    return True


def _check_runs(model: nn.Module, sample: Sample) -> None:
    try:
        model(*(x.clone() for x in sample))
    except InputError:
        raise
    except FAILURES as error:
        shapes = ", ".join(str(list(x.shape)) for x in sample)
        raise InputError(f"the model does not run on the shape {shapes}: {error}") from error
