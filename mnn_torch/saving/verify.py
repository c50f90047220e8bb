"""Importing the bytes about to be saved, to check them against the model and measure any rounding."""

import contextlib
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..checking.metrics import relative_error
from ..format.errors import MNNError
from ..format.files import ModelFile
from ..format.schema import Convolution2D
from ..format.weights import conv_weight, storage
from ..importer.learning.parameters import borrowing, is_left_out
from ..importer.specs import input_specs
from ..model.loading import import_file
from ..model.module import Model
from ..model.provenance import ops_by_graph
from ..model.weights import weights_of
from .edits import EditError, hooked_layers, without_hooks
from .report import SavedWeight
from .trial import FAILURES, outputs_of, suitable_inputs

_ROUNDING = 1e-6


def reopened(model: Model, file: ModelFile, resized: set[str]) -> Model:
    """The import of what ``model`` is being saved as. It holds no copy of the weights."""
    options = model.source.options
    given = options.input_shapes or {}
    try:
        pairs = zip(model.input_specs, input_specs(file.net), strict=True)
        shapes = {new.name: given[old.name] for old, new in pairs if old.name in given}
        with warnings.catch_warnings(action="ignore"), borrowing():
            return import_file(
                file, options._replace(outputs=None, input_shapes=shapes, random_weights=False)
            )
    except MNNError as failure:
        raise MNNError(f"{_blame(resized)}{failure}") from failure


def verify(
    model: Model, saved: Model, resized: set[str], given: Sequence[Tensor] | None
) -> tuple[tuple[SavedWeight, ...], float]:
    """Raise if ``saved`` is not the model. Returns the rounded weights, and their error in the outputs."""
    if len(saved.output_specs) != len(model.output_specs):
        raise MNNError(
            f"the file would have {len(saved.output_specs)} outputs, not {len(model.output_specs)}"
        )
    _check_constants(model, saved, bool(resized))
    decode_on_use(saved)
    ops, current = ops_by_graph(saved.source.net), {weight.name: weight for weight in weights_of(model)}
    rounded = []
    for weight in weights_of(saved):
        if weight.name in current:
            wanted = current.pop(weight.name).tensor.cpu()
            found = weight.tensor.to(wanted.dtype)
            if not torch.equal(found, wanted) and (error := relative_error(found, wanted)) > _ROUNDING:
                rounded.append(
                    SavedWeight(weight.name, storage(ops[weight.origin.graph][weight.origin.op]), error)
                )
    # Equal weights in the same ops need no run.
    same_ops = [[op.type for op in x.source.net.oplists] for x in (model, saved)]
    if (
        not (rounded or resized or current or given is not None or hooked_layers(model))
        and same_ops[0] == same_ops[1]
    ):
        return (), 0.0
    error = _output_error(model, saved, resized, given)
    if (resized and error == math.inf) or (error > _allowed(model) and not rounded):
        raise MNNError(f"{_blame(resized)}the file would not compute what the model does")
    return tuple(rounded), error if rounded else 0.0


def _output_error(model: Model, saved: Model, resized: set[str], given: Sequence[Tensor] | None) -> float:
    """It is NaN if no inputs were given, and random ones do not suit the model."""
    hooked = ", ".join(hooked_layers(model)[:5])
    try:
        trial = suitable_inputs(model) if given is None else (tuple(given), outputs_of(model, given))
    except FAILURES as failure:
        raise MNNError(f"{_blame(resized)}the model does not run on these inputs: {failure}") from failure
    if trial is None:
        # Unless no size fitted, the import has shown that the layers fit each other.
        fits = any(-1 not in x.shape for layer in saved.layers if not layer.folded for x in layer.outputs)
        if hooked or (resized and not fits):
            why = f"a forward hook on '{hooked}' may change the result, and " if hooked else _blame(resized)
            raise MNNError(
                f"{why}the model does not run on random inputs; if it runs on others, pass inputs="
            )
        return math.nan
    inputs, expected = trial
    if hooked and _distance(model, inputs, expected, plain=True) > _allowed(model):
        raise EditError(f"a forward hook on '{hooked}' changes the result, and no file can hold it")
    return _distance(saved.to(model._anchor), inputs, expected)


def _distance(model: Model, inputs: Sequence[Tensor], expected: list[Tensor], plain: bool = False) -> float:
    with without_hooks(model) if plain else contextlib.nullcontext():
        try:
            actual = outputs_of(model, inputs)
        except FAILURES:
            return math.inf
    return max(map(relative_error, actual, expected)) if len(actual) == len(expected) else math.inf


def _allowed(model: Model) -> float:
    return max(1e-4, 8 * torch.finfo(model._anchor.dtype).eps)


def _blame(resized: set[str]) -> str:
    return f"after the change of width in '{', '.join(sorted(resized))}', " if resized else ""


class _Decoded(nn.Module):
    """A weight that exists only while it is used. It follows the device and the dtype of an empty one."""

    def __init__(self, record: Convolution2D, shape: torch.Size) -> None:
        super().__init__()
        self.record, self.shape = record, shape

    def forward(self, empty: Tensor) -> Tensor:
        return torch.from_numpy(conv_weight(self.record).reshape(self.shape)).to(empty)


def decode_on_use(saved: Model) -> None:
    """Make a model from :func:`reopened` runnable."""
    ops = ops_by_graph(saved.source.net)
    for weight in [weight for weight in weights_of(saved) if is_left_out(weight.held)]:
        decoded = _Decoded(ops[weight.origin.graph][weight.origin.op].main, weight.held.shape)
        weight.owner.weight = nn.Parameter(torch.empty(0, device="cpu"))
        parametrize.register_parametrization(weight.owner, "weight", decoded, unsafe=True)


def _check_constants(model: Model, saved: Model, resized: bool) -> None:
    """Buffers are folded from the file and never written back, so they must be as they were."""
    expected = defaultdict(list)
    for stem, _, buffer in _buffers(saved):
        expected[stem].append(buffer)
    counts = Counter(stem for stem, *_ in _buffers(model))
    for stem, name, buffer in _buffers(model):
        others = [other for other in expected[stem] if other.shape == buffer.shape]
        # Another release may have folded other things.
        if len(expected[stem]) != counts[stem] or (resized and not others) or name.endswith(".weight_scale"):
            continue
        if not any(_is_same(buffer, other) for other in others):
            raise EditError(f"the constant '{name}' was changed; only parameters can be saved")


def _buffers(model: Model) -> Iterator[tuple[str, str, Tensor]]:
    """Each buffer with its name, and that name less the number that tells the constants of one op apart."""
    names = {name for name, _ in model.named_buffers()}
    for name, buffer in model.named_buffers():
        stem = re.sub(r"_\d+$", "", name)
        yield stem if stem in names else name, name, buffer


def _is_same(ours: Tensor, theirs: Tensor) -> bool:
    """Whatever narrower type the model has been cast to, it still agrees this far."""
    ours, theirs = ours.cpu(), theirs.to(ours.dtype)
    return torch.equal(ours, theirs) or torch.allclose(
        ours.double(), theirs.double(), 2**-7, 2**-24, equal_nan=True
    )
