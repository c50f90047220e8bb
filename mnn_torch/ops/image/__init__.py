"""MNN's image preprocessing, and helpers for setting it up and for mapping results back."""

from .preprocessing import Preprocessing
from .process import ImageProcess, image_process
from .transforms import map_boxes, map_points

__all__ = ["ImageProcess", "Preprocessing", "image_process", "map_boxes", "map_points"]
