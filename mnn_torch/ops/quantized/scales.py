"""Keeping the scales of int8 layers with their weights."""

from torch import nn

from .rounding import Float32Buffers


def keep_scales(module: nn.Module) -> None:
    """Put the scales of the int8 layers within ``module`` into its ``state_dict``.

    An imported model leaves them out, since its file holds them.
    """
    for layer in module.modules():
        if isinstance(layer, Float32Buffers):
            for name, buffer in list(layer.named_buffers(recurse=False)):
                layer.register_buffer(name, buffer)
