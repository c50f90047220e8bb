"""Removing the reshapes that dress a fully connected layer as a 1x1 convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ...graph.nodes import is_size, layer_of, replace
from ...ops import movement
from ...ops.convolution import as_pixels
from ...ops.elementwise import gelu
from ...ops.layout import convert_tensor

_ACTIVATIONS = (torch.relu, F.hardtanh, F.leaky_relu, F.silu, F.hardswish, torch.sigmoid, torch.tanh, gelu)


def unwrap_linear(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Apply each ``nn.Linear`` to its tensor directly, so that no size around it names the layer's width."""
    for pixels in graph.find_nodes(op="call_function", target=as_pixels):
        _activate_first(pixels)
        rows = pixels.all_input_nodes[0]
        _read_rows(pixels, rows, channel_axis=1)
        chain = [rows.all_input_nodes[0], rows] if rows.target in _ACTIVATIONS else [rows]
        if not isinstance(layer_of(chain[0], attributes), nn.Linear):
            continue
        for user in [user for user in rows.users if user.target is torch.reshape]:
            if _keeps_matrix(user, rows) or (len(rows.users) == 1 and _skip_flattening(chain, user)):
                replace(user, rows)


def _activate_first(pixels: fx.Node) -> None:
    """Move an activation from after the view to before it."""
    if len(pixels.users) == 1 and (activation := next(iter(pixels.users))).target in _ACTIVATIONS:
        rows = pixels.all_input_nodes[0]
        activation.replace_all_uses_with(pixels)
        activation.replace_input_with(pixels, rows)
        pixels.replace_input_with(rows, activation)
        activation.append(pixels)
        activation.meta["example"] = rows.meta["example"]


def _read_rows(view: fx.Node, rows: fx.Node, channel_axis: int) -> None:
    """Point the users of a one-pixel ``view`` that do not need its four axes at the matrix behind it."""
    pixel_axes = [axis for axis in (1, 2, 3) if axis != channel_axis]
    for user in list(view.users):
        setting: Any = user.args[1] if len(user.args) > 1 else None
        if user.target is convert_tensor:
            _read_rows(user, rows, 4 - channel_axis)
        elif user.target is torch.reshape:
            user.replace_input_with(view, rows)
        elif is_size(user, view, 0) or is_size(user, view, channel_axis):
            user.args = (rows, min(setting, 1))
        elif (user.target is movement.flatten_to_matrix and setting == 1) or (
            user.target is movement.squeeze and list(setting) == pixel_axes
        ):
            user.replace_all_uses_with(rows)
    for user in [user for user in view.users if user.target is convert_tensor and not user.users]:
        view.graph.erase_node(user)
    if not view.users and view.target is as_pixels:
        view.graph.erase_node(view)


def _keeps_matrix(reshape: fx.Node, rows: fx.Node) -> bool:
    """Whether ``reshape`` gives the matrix ``rows`` its own shape at every input size."""
    dims: Any = reshape.args[1]
    if len(dims) != 2 or rows.meta["example"].ndim != 2:
        return False
    same_width = dims[1] == rows.meta["example"].shape[1] or is_size(dims[1], rows, 1)
    return (same_width and dims[0] == -1) or (is_size(dims[0], rows, 0) and (same_width or dims[1] == -1))


def _skip_flattening(chain: list[fx.Node], reshape: fx.Node) -> bool:
    """Feed the layer its unflattened input, if ``reshape`` only puts that tensor's leading axes back."""
    flatten = chain[0].all_input_nodes[0]
    if flatten.target is not torch.reshape or any(len(node.users) > 1 for node in chain):
        return False
    source = flatten.all_input_nodes[0]
    dims: Any = reshape.args[1]
    example = source.meta["example"]
    if (
        len(dims) != example.ndim
        or example.shape[-1:] != flatten.meta["example"].shape[1:]
        or dims[-1] != chain[0].meta["example"].shape[1]
        or not all(is_size(size, source, axis) for axis, size in enumerate(dims[:-1]))
    ):
        return False
    chain[0].replace_input_with(flatten, source)
    for node in chain:
        node.meta["example"] = example = node.meta["probe"](example, *node.args[1:])
    return True
