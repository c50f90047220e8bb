"""Resampling, image preprocessing and detection heads."""

from .layers import PoolType
from .record import ByteEnum, Floats, Int8, Ints, OpenEnum, Table, float32
from .tensors import Blob, DataType


class CoordinateTransformationMode(ByteEnum):
    NotSet, AlignCorners, HalfPixels, PytorchHalfPixels, Asymmetric = range(5)
    TensorflowHalfPixels, TensorflowCropAndResize = range(5, 7)


class CropAndResizeMethod(ByteEnum):
    BILINEAR, NEAREST = range(2)


class SampleMode(ByteEnum):
    BILINEAR, NEAREST = range(2)


class BorderMode(ByteEnum):
    ZEROS, CLAMP, REFLECTION, CUBE = range(4)


class ImageFormatType(OpenEnum):
    RGBA, RGB, BGR, GRAY, BGRA, YCrCb, YUV, HSV, XYZ, BGR555, BGR565 = range(11)
    YUV_NV21, YUV_NV12, YUV_I420, HSV_FULL = range(11, 15)


class FilterType(ByteEnum):
    NEAREST, BILINEAR, BICUBIC = range(3)


class WrapType(ByteEnum):
    CLAMP_TO_EDGE, ZERO, REPEAT = range(3)


class Interp(Table):
    width_scale: float = 0.0
    height_scale: float = 0.0
    output_width: int = 0
    output_height: int = 0
    resize_type: int = 0
    align_corners: bool = False
    half_pixel_centers: bool = False
    width_offset: float = 0.0
    height_offset: float = 0.0
    cubic_coeff_a: float = -0.75
    ctm: CoordinateTransformationMode = CoordinateTransformationMode.NotSet
    depth_scale: float = 0.0
    output_depth: int = 0
    depth_offset: float = 0.0


class Resize(Table):
    x_scale: float = 0.0
    y_scale: float = 0.0


class CropAndResize(Table):
    extrapolation_value: float = 0.0
    method: CropAndResizeMethod = CropAndResizeMethod.BILINEAR


class GridSample(Table):
    mode: SampleMode = SampleMode.BILINEAR
    padding_mode: BorderMode = BorderMode.ZEROS
    align_corners: bool = False
    backward: bool = False


class ImageProcessParam(Table):
    filter_type: FilterType = FilterType.NEAREST
    source_format: ImageFormatType = ImageFormatType.RGBA
    dest_format: ImageFormatType = ImageFormatType.RGBA
    wrap: WrapType = WrapType.CLAMP_TO_EDGE
    mean: Floats = ()
    normal: Floats = ()
    transform: Floats = ()
    padding_value: Int8 = 0
    shape: Ints = ()
    output_type: DataType = DataType.DT_INVALID
    draw: bool = False


class PriorBox(Table):
    min_sizes: Floats = ()
    max_sizes: Floats = ()
    aspect_ratios: Floats = ()
    variances: Floats = ()
    flip: bool = False
    clip: bool = False
    image_width: int = 0
    image_height: int = 0
    step_width: int = 0
    step_height: int = 0
    offset: float = 0.0


class DetectionOutput(Table):
    class_count: int = 0
    nms_thresholdold: float = 0.0
    nms_top_k: int = 0
    keep_top_k: int = 0
    confidence_threshold: float = 0.0
    share_location: int = 0
    background_lable: int = 0
    variance_encoded_target: int = 0
    code_type: int = 0
    objectness_score: float = float32(0.01)


class DetectionPostProcessParam(Table):
    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 0
    nms_score_threshold: float = 0.0
    iou_threshold: float = 0.0
    num_classes: int = 0
    use_regular_nms: bool = False
    center_size_encoding: Floats = ()


class NonMaxSuppressionV2(Table):
    pass


class RoiParameters(Table):
    pooled_width: int = 0
    pooled_height: int = 0
    spatial_scale: float = 0.0
    sampling_ratio: int = -1
    aligned: bool = False
    pool_type: PoolType = PoolType.AVEPOOL
    output_grad: bool = False


class Proposal(Table):
    feat_stride: int = 0
    base_size: int = 0
    pre_nms_top_n: int = 0
    after_nms_top_n: int = 0
    nms_threshold: float = 0.0
    min_size: int = 0
    ratios: Blob | None = None
    scales: Blob | None = None
    anchors: Blob | None = None
