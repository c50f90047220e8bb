"""MNN's operators as functions and modules."""

from .channel_scale import Scale, scale
from .image import ImageProcess, Preprocessing, image_process, map_boxes, map_points
from .layout import ConvertTensor, convert_tensor, pack_nc4hw4, unpack_nc4hw4
from .resizing.operators import Interp, Resize, interp, resize
from .space.batch import BatchToSpaceND, SpaceBatch, SpaceToBatchND, batch_to_space_nd, space_to_batch_nd
from .space.depth import DepthToSpace, SpaceToDepth, depth_to_space, space_to_depth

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
