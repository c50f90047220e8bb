"""MNN's image preprocessing, and helpers for setting it up and for mapping results back."""

from mnn_torch.ops.image.matrices import map_boxes, map_points
from mnn_torch.ops.image.preprocessing import Preprocessing
from mnn_torch.ops.image.process import ImageProcess, image_process

__all__ = ["ImageProcess", "Preprocessing", "image_process", "map_boxes", "map_points"]
