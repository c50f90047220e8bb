"""MNN's operators as functions and modules."""

from .channel_scale import Scale, scale
from .convolution import pad_same
from .detection import detection_output, detection_post_process, prior_box
from .elementwise import GELU, reflow
from .image import ImageProcess, Preprocessing, image_process, map_boxes, map_points
from .indexing import gather, scatter_nd
from .layout import ConvertTensor, convert_tensor, pack_nc4hw4, unpack_nc4hw4
from .padding import pad
from .pooling import AvgPool, MaxPool, PoolAxis
from .quantized.convolution import Int8Conv2d
from .quantized.kernels import Int8AvgPool
from .quantized.rounding import FloatToInt8, Grid, Int8ToFloat, dequantize, fake_quantize, quantize
from .quantized.scales import keep_scales
from .reduction import reduce
from .resizing.kernels import resample_any_axes
from .resizing.operators import Interp, Resize, interp, resize
from .space.batch import BatchToSpaceND, SpaceBatch, SpaceToBatchND, batch_to_space_nd, space_to_batch_nd
from .space.depth import DepthToSpace, SpaceToDepth, depth_to_space, space_to_depth
from .suppression import non_max_suppression

__all__ = [
    "GELU",
    "AvgPool",
    "BatchToSpaceND",
    "ConvertTensor",
    "DepthToSpace",
    "FloatToInt8",
    "Grid",
    "ImageProcess",
    "Int8AvgPool",
    "Int8Conv2d",
    "Int8ToFloat",
    "Interp",
    "MaxPool",
    "PoolAxis",
    "Preprocessing",
    "Resize",
    "Scale",
    "SpaceBatch",
    "SpaceToBatchND",
    "SpaceToDepth",
    "batch_to_space_nd",
    "convert_tensor",
    "depth_to_space",
    "dequantize",
    "detection_output",
    "detection_post_process",
    "fake_quantize",
    "gather",
    "image_process",
    "interp",
    "keep_scales",
    "map_boxes",
    "map_points",
    "non_max_suppression",
    "pack_nc4hw4",
    "pad",
    "pad_same",
    "prior_box",
    "quantize",
    "reduce",
    "reflow",
    "resample_any_axes",
    "resize",
    "scale",
    "scatter_nd",
    "space_to_batch_nd",
    "space_to_depth",
    "unpack_nc4hw4",
]
