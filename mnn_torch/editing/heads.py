"""Giving a classifier a new head, with everything after it that holds a number for each class."""

import copy
from collections.abc import Iterator

import torch
from torch import fx, nn

from ..format.errors import MNNError, printable
from ..model.module import Model
from ..ops import Scale
from ..ops.quantized.convolution import Int8Conv2d
from ..ops.quantized.rounding import Int8ToFloat
from ..support.checks import check_count
from ..support.internals import tree_leaves

_NEUTRAL = {torch.add: 0.0, torch.sub: 0.0, torch.mul: 1.0, torch.div: 1.0}


def replace_head(model: Model, width: int, *, layer: str | None = None) -> nn.Module:
    """Put in a freshly initialised last layer with ``width`` outputs, and return it.

    A separate bias, Scale, PReLU or int8 cast after it is resized and reset too. An int8 layer stays one.

    Args:
        model: What :func:`load` returned. It is changed in place.
        width: The new number of classes.
        layer: The name of a convolution or linear layer in the module. By default, the last.

    Raises:
        MNNError: The rest of the graph needs the old width. The model is then left as it was.
    """
    check_count("width", width)
    heads = {str(node.target): node for node in model.graph.nodes if _is_head(model, node)}
    name = last_layer(model) if layer is None else layer
    if name not in heads:
        raise MNNError("the model has no convolution or linear layer" + f" '{printable(name)}'" * bool(name))
    head = getattr(model, name)
    if getattr(head, "groups", 1) != 1:
        raise MNNError(f"layer '{name}' has groups, so its outputs are tied to its inputs")
    parts = {name: _resized(head, width), **dict(_followers(model, heads[name], len(head.weight), width))}
    before = {key: getattr(model, key) for key in parts}
    try:
        for key, part in parts.items():
            setattr(model, key, part)
        with torch.no_grad():
            outputs = tree_leaves(model(*model.example_inputs()))
    except (MNNError, RuntimeError, ValueError, IndexError) as error:
        for key, part in before.items():
            setattr(model, key, part)
        raise MNNError(f"the graph after layer '{name}' needs its old width: {error}") from error
    model.output_specs = tuple(
        spec._replace(shape=tuple(min(n, 0) or size for n, size in zip(spec.shape, x.shape, strict=False)))
        for spec, x in zip(model.output_specs, outputs, strict=True)
    )
    return getattr(model, name)


def last_layer(model: Model) -> str:
    """The name of the last convolution or linear layer, or "" if there is none."""
    return next((str(node.target) for node in reversed(model.graph.nodes) if _is_head(model, node)), "")


def _is_head(model: Model, node: fx.Node) -> bool:
    return node.op == "call_module" and isinstance(getattr(model, str(node.target)), nn.Conv2d | nn.Linear)


def _resized(old: nn.Module, width: int) -> nn.Module:
    """A layer with the settings of ``old``, ``width`` outputs and new parameters."""
    new = copy.deepcopy(old)
    for key in ("out_channels", "out_features", "channels", "num_parameters"):
        if hasattr(new, key):
            setattr(new, key, width)
    for key, weight in old.named_parameters():
        setattr(new, key, nn.Parameter(weight.new_empty(width, *weight.shape[1:])))
    if isinstance(new, Int8Conv2d):
        new.weight_scale = new.weight_scale.new_zeros(width)  # So each filter gets the finest that fits.
    new.reset_parameters()  # type: ignore[operator]
    return new


def _followers(
    model: Model, head: fx.Node, old: int, new: int
) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """Replacements for what holds a number for each of the ``old`` channels that come from ``head``."""
    reached = {head}
    for node in model.graph.nodes:
        if reached.isdisjoint(node.all_input_nodes) or node.target == "size" or _is_head(model, node):
            continue
        reached.add(node)
        part = getattr(model, node.target) if node.op == "call_module" else None
        if isinstance(part, Scale | nn.PReLU) and len(part.weight) == old:
            yield node.target, _resized(part, new)
        elif isinstance(part, Int8ToFloat) and part.scale.numel() > 1:
            yield node.target, Int8ToFloat(part.scale.mean(), part.zero.mean().round())
        for operand in node.all_input_nodes if node.target in _NEUTRAL else ():
            while operand not in reached and operand.all_input_nodes:  # Through any rounding.
                operand = operand.all_input_nodes[0]
            weight = model._parameters.get(operand.target) if operand.op == "get_attr" else None
            if weight is not None and weight.numel() == old and old in weight.shape:
                shape = list(weight.shape)
                shape[-1 - shape[::-1].index(old)] = new
                yield operand.target, nn.Parameter(weight.new_full(shape, _NEUTRAL[node.target]))
