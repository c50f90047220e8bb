"""Importing what is about to be saved, to check it against the model and to measure any rounding."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..checking.metrics import relative_error
from ..format.errors import MNNError
from ..format.files import ModelFile
from ..format.schema import Net
from ..format.weights import storage
from ..model.loading import import_file
from ..model.module import Model
from ..model.provenance import op_at
from .edits import EditError, hooked_layers
from .records import weights_of
from .report import SavedWeight

_ROUNDING = 1e-6


def verify(
    model: Model, net: Net, resized: set[str], given: Sequence[Tensor] | None
) -> tuple[tuple[SavedWeight, ...], float]:
    """Raise if ``net`` is not the model. Returns the rounded weights, and their error in the outputs."""
    blame = f"after the change of width in '{', '.join(sorted(resized))}', " if resized else ""
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = import_file(ModelFile(net, "the file", 0, False), model.source.options)
    except MNNError as failure:
        raise MNNError(f"{blame}{failure}") from failure
    _check_constants(model, saved, bool(resized))

    current = {weight.name: weight.tensor for weight in weights_of(model)}
    rounded = []
    for weight in weights_of(saved):
        if (wanted := current.get(weight.name)) is not None:
            error = relative_error(weight.tensor.to(wanted.dtype), wanted.cpu())
            if error > _ROUNDING:
                rounded.append(SavedWeight(weight.name, storage(op_at(net, weight.origin)), error))
    hooked = hooked_layers(model)
    if not (rounded or resized or hooked):
        return (), 0.0

    saved.to(model._anchor)
    try:
        inputs = model.example_inputs() if given is None else tuple(given)
        expected = _outputs(model, inputs)
    except (MNNError, RuntimeError, ValueError) as failure:
        raise MNNError(f"{blame}the model does not run: {failure}") from failure
    error = max(map(relative_error, _outputs(saved, inputs), expected))
    allowed = max(1e-4, 8 * torch.finfo(model._anchor.dtype).eps)
    if resized and (error == torch.inf or (error > allowed and not rounded)):
        raise MNNError(f"{blame}the file would not compute what the model does")
    if hooked:
        saved.load_state_dict(current, strict=False)
        if not resized and max(map(relative_error, _outputs(saved, inputs), expected)) > allowed:
            raise EditError(
                f"a forward hook on '{', '.join(hooked[:5])}' changes the result, and no file can hold it"
            )
    return tuple(rounded), error if rounded else 0.0


def _outputs(model: Model, inputs: tuple[Tensor, ...]) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For graphs with random ops.
        return [x.cpu() for x in tree_leaves(model(*inputs))]


def _check_constants(model: Model, saved: Model, resized: bool) -> None:
    """Buffers are folded from the file and never written back, so they must be as they were."""
    expected = dict(saved.named_buffers())
    for name, buffer in model.named_buffers():
        other = expected.get(name)
        if other is None or (resized and other.shape != buffer.shape) or name.endswith(".weight_scale"):
            continue
        # Whatever narrower type the model has been cast to, it still agrees this far.
        ours, theirs = buffer.cpu().double(), other.to(buffer.dtype).double()
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 2**-7, 2**-24, equal_nan=True):
            raise EditError(f"the constant '{name}' was changed; only parameters can be saved")
