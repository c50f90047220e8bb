"""Making a quantised model's roundings part of its training."""

import operator
from typing import Any

import torch
from torch import fx, nn

from ..format.errors import MNNError
from ..format.interface import output_names
from ..format.schema import Convolution2D
from ..format.weights import conv_codes, has_codes
from ..importer.quantized.plan import Plan, annotations
from ..model.module import Model
from ..model.provenance import ops_by_graph
from ..model.rounded import ROUNDED
from ..model.structure import calls, structure
from ..model.weights import weights_of
from ..ops.quantized import kernels, rounding
from ..ops.quantized.convolution import Int8Conv2d
from ..ops.quantized.learned import ActivationScales, LearnedInt8Conv2d, snap
from ..saving import unwrap
from ..saving.edits import check_edits

_SCALES = "_activation_scales"


def keep_rounded(model: nn.Module) -> None:
    """Make each float layer whose file stores integers round its weights to those in every call.

    Training then sees the rounding, and ``save`` keeps the bits. :func:`quantize` does this itself.
    """
    model = unwrap(model)
    ops = ops_by_graph(model.source.net)
    for weight in weights_of(model):
        layer, op = weight.owner, ops[weight.origin.graph][weight.origin.op]
        stored = weight.attribute == "weight" and isinstance(op.main, Convolution2D) and has_codes(op.main)
        if (
            not stored
            or type(layer) not in ROUNDED
            or (codes := conv_codes(op.main)).q.size != weight.held.numel()
        ):
            continue
        for name, values in (("weight_scale", codes.scale), ("weight_offset", codes.offset)):
            layer.register_buffer(name, torch.tensor(values, device=weight.held.device), persistent=False)
        top = 2 ** (codes.bits - 1) - 1
        vars(layer)["weight_range"] = min(-top, int(codes.q.min())), top
        _become(model, weight.name.rpartition(".")[0], ROUNDED[type(layer)])


def learn_scales(model: nn.Module) -> nn.Parameter:
    """Let training move the scales of an int8 model's activations, and ``save`` write them.

    Returns:
        The model's new parameter: for each scale, the logarithm of its factor. It starts at 0.

    Raises:
        MNNError: The model has no such scales, as when it computes in float or has explicit int8 ops.
    """
    model = unwrap(model)
    if isinstance(module := getattr(model, _SCALES, None), ActivationScales):
        return module.log_factor
    check_edits(model)
    if not (free := _free_scales(model)):
        raise MNNError("the model has no int8 activations whose scales can be learned")
    model.add_module(_SCALES, module := ActivationScales(torch.tensor(free, device=model._anchor.device)))
    graph = model.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        vector = graph.call_module(_SCALES)
        scales = {scale: graph.call_function(operator.getitem, (vector, i)) for i, scale in enumerate(free)}
    factors = {rounding.reciprocal(scale): node for scale, node in scales.items()}
    for node in list(graph.nodes):
        layer = _module(model, node)
        if node.target in (rounding.fake_quantize, rounding.dequantize) and node.args[1] in scales:
            node.update_arg(1, scales[node.args[1]])
            node.target = snap if node.target is rounding.fake_quantize else node.target
        elif node.target is rounding.quantize and node.args[1] in factors:
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(torch.reciprocal, (factors[node.args[1]],)))
        elif _can_learn(layer):
            node.args = (*node.args, *(scales.get(scale, scale) for scale in _scales_of(layer)))
            _become(model, node.target, LearnedInt8Conv2d)
    model.recompile()
    model._structure = model._structure | {
        "": model._structure[""]._replace(calls=calls(model)),
        _SCALES: structure(module)[""],
    }
    return module.log_factor


def _free_scales(model: Model) -> list[float]:
    """The scales in the file's annotations, less those that a table, a constant or an odd layer uses."""
    net = model.source.net
    ids = {name: tensor for tensor, name in enumerate(net.tensor_name)}
    grids = Plan(
        net.oplists, annotations(net.extra_tensor_describe), map(ids.__getitem__, output_names(net))
    ).grids
    folded = (ids.get(spec.name) for layer in model.layers if layer.folded for spec in layer.outputs)
    fixed: set[Any] = {0.0, 1.0, *(grids[tensor].scale for tensor in folded if tensor in grids)}
    for node in model.graph.nodes:
        if node.target is kernels.look_up:
            fixed |= {node.args[3], node.args[0].args[1]}
        elif not _can_learn(layer := _module(model, node)):
            fixed.update(_scales_of(layer))
    scales = sorted({grid.scale for grid in grids.values() if grid.scale > 0} - fixed)
    factors = [rounding.reciprocal(scale) for scale in scales]
    return [s for s, f in zip(scales, factors, strict=True) if f not in fixed and factors.count(f) == 1]


def _module(model: Model, node: fx.Node) -> Any:
    return model.get_submodule(str(node.target)) if node.op == "call_module" else None


def _can_learn(layer: Any) -> bool:
    return type(layer) is Int8Conv2d and layer.form == "float_bias" and layer.output_grid is not None


def _scales_of(layer: Any) -> list[float]:
    grids = (getattr(layer, name, None) for name in ("input_grid", "output_grid"))
    return [grid.scale for grid in grids if grid is not None]


def _become(model: Model, name: str, kind: type[nn.Module]) -> None:
    """Change a layer's class in place, keeping its parameters and hooks, and tell ``save``."""
    model.get_submodule(name).__class__ = kind
    part = model._structure[name]
    settings = {key: item for key, item in part.settings.items() if not isinstance(item, rounding.Grid)}
    model._structure = model._structure | {name: part._replace(kind=kind, settings=settings)}
