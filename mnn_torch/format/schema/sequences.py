"""Recurrent layers, attention, tensor arrays and text."""

from .layers import Convolution2D, LayerNorm
from .record import EMPTY, FloatArray, Ints, Table
from .tensors import Blob, DataType, TensorQuantInfo


class LSTM(Table):
    output_count: int = 0
    weight_size: int = 0
    clipping_threshold: float = 0.0
    weight_i: Blob | None = None
    weight_h: Blob | None = None
    bias: Blob | None = None
    weight_iq: Blob | None = None
    weight_ia: Blob | None = None
    quant_scale: float = 0.0


class LSTMBlockCell(Table):
    cell_clip: float = 3.0
    forget_bias: float = 1.0
    use_peephole: bool = False


class RNNParam(Table):
    num_units: int = 0
    is_bidirectional_rnn: bool = False
    linear_before_reset: bool = False
    keep_all_outputs: bool = False
    fw_gate_weight: Blob | None = None
    fw_gate_bias: Blob | None = None
    fw_candidate_weight: Blob | None = None
    fw_candidate_bias: Blob | None = None
    fw_recurrent_bias: Blob | None = None
    bw_gate_weight: Blob | None = None
    bw_gate_bias: Blob | None = None
    bw_candidate_weight: Blob | None = None
    bw_candidate_bias: Blob | None = None
    bw_recurrent_bias: Blob | None = None


class TensorArray(Table):
    dynamic_size: bool = False
    identical_element_shapes: bool = False
    element_shape: Ints = ()
    t: DataType = DataType.DT_FLOAT
    axis: int = 0
    keepdims: bool = True
    new_axis: bool = False


class AttentionParam(Table):
    kv_cache: bool = True
    kv_shared_layer: str = ""
    layer_index: int = -1
    kv_shared_layer_index: int = -1
    mhq_quant: list[TensorQuantInfo] = EMPTY
    output_c4: bool = False
    attn_scale: float = 0.0


class LinearAttentionParam(Table):
    attn_type: str = ""
    num_k_heads: int = 0
    num_v_heads: int = 0
    head_k_dim: int = 0
    head_v_dim: int = 0
    use_qk_l2norm: bool = False
    gate_fold: bool = False  # This field and the next two came after 3.6.1.
    gate_coef: FloatArray = EMPTY
    gate_bias: FloatArray = EMPTY


class RoPEParam(Table):
    rope_cut_head_dim: int = 0
    num_head: int = 0
    kv_num_head: int = 0
    head_dim: int = 0
    q_norm: LayerNorm | None = None
    k_norm: LayerNorm | None = None


class FusedLinearParam(Table):
    convs: list[Convolution2D] = EMPTY
    act_silu_mul: bool = False
    has_ln: bool = False
    ln: LayerNorm | None = None
    ln_fold: bool = False


class FmhaV2Param(Table):
    heads: int = 0


class FmhcaParam(Table):
    heads: int = 0


class AsString(Table):
    t: DataType = DataType.DT_INVALID
    precision: int = 0
    scientific: bool = False
    shortest: bool = False
    width: int = 0
    fill_string: str = ""


class ReduceJoin(Table):
    keep_dims: bool = False
    separator: str = ""
