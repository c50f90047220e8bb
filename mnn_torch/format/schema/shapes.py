"""Ops that create, reshape, slice and gather tensors."""

from .record import ByteEnum, Ints, Table
from .tensors import Blob, DataFormat, DataType, NetSource


class DepthToSpaceMode(ByteEnum):
    DCR, CRD = range(2)


class PadValueMode(ByteEnum):
    CONSTANT, REFLECT, SYMMETRIC, EDGE = range(4)


class Axis(Table):
    axis: int = 0


class TensorConvertInfo(Table):
    source: DataFormat = DataFormat.NCHW
    dest: DataFormat = DataFormat.NCHW


class ShapeParam(Table):
    has_start: bool = False
    start: int = 0
    has_end: bool = False
    end: int = 0


class Size(Table):
    output_data_type: DataType = DataType.DT_INVALID


class Rank(Table):
    pass


class Fill(Table):
    pass


class Range(Table):
    tidx: DataType = DataType.DT_INVALID


class OneHotParam(Table):
    d_type: DataType = DataType.DT_FLOAT
    axis: int = -1


class Reshape(Table):
    dims: Ints = ()
    dim_type: DataFormat = DataFormat.NCHW


class Flatten(Table):
    axis: int = 0
    end_axis: int = 0


class SqueezeParam(Table):
    squeeze_dims: Ints = ()


class ExpandDims(Table):
    t: DataType = DataType.DT_INVALID
    tdim: DataType = DataType.DT_INVALID
    axis: int = 0


class Permute(Table):
    dims: Ints = ()


class Transpose(Table):
    tperm: DataType = DataType.DT_INVALID


class PackParam(Table):
    data_type: DataType = DataType.DT_INVALID
    axis: int = 0


class PadParam(Table):
    mode: PadValueMode = PadValueMode.CONSTANT


class Slice(Table):
    axis: int = 0
    slice_points: Ints = ()
    source_type: NetSource = NetSource.CAFFE


class SliceTf(Table):
    t: DataType = DataType.DT_INVALID


class StridedSliceParam(Table):
    index: DataType = DataType.DT_INVALID
    t: DataType = DataType.DT_INVALID
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    from_type: int = 0


class Crop(Table):
    axis: int = 2
    offset: Ints = ()


class Gather(Table):
    tindices: DataType = DataType.DT_INVALID
    tparams: DataType = DataType.DT_INVALID
    validate_indices: bool = False
    axis: int = 0


class GatherV2(Table):
    taxis: DataType = DataType.DT_INVALID
    tindices: DataType = DataType.DT_INVALID
    tparams: DataType = DataType.DT_INVALID


class SpaceBatch(Table):
    block_shape: Blob | None = None
    padding: Blob | None = None


class DepthSpaceParam(Table):
    block_size: int = 0
    mode: DepthToSpaceMode = DepthToSpaceMode.DCR


class ReverseSequenceParam(Table):
    batch_dim: int = 0
    seq_dim: int = 0
