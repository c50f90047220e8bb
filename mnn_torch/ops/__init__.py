"""MNN's operators as functions and modules."""

from .channel_scale import Scale, scale
from .depth_space import DepthToSpace, SpaceToDepth, depth_to_space, space_to_depth
from .image import ImageProcess, Preprocessing, image_process, map_boxes, map_points
from .interpolation import Interp, Resize, interp, resize
from .layout import ConvertTensor, convert_tensor, pack_nc4hw4, unpack_nc4hw4
from .space_batch import (
    BatchToSpaceND,
    SpaceBatch,
    SpaceToBatchND,
    batch_to_space_nd,
    space_to_batch_nd,
)

__all__ = [
    "BatchToSpaceND",
    "ConvertTensor",
    "DepthToSpace",
    "ImageProcess",
    "Interp",
    "Preprocessing",
    "Resize",
    "Scale",
    "SpaceBatch",
    "SpaceToBatchND",
    "SpaceToDepth",
    "batch_to_space_nd",
    "convert_tensor",
    "depth_to_space",
    "image_process",
    "interp",
    "map_boxes",
    "map_points",
    "pack_nc4hw4",
    "resize",
    "scale",
    "space_to_batch_nd",
    "space_to_depth",
    "unpack_nc4hw4",
]
