"""MNN's own LSTM, GRU and RNN ops."""

import torch
from torch import Tensor

from ....format.schema import LSTM, Blob, LSTMBlockCell, OpType, RNNParam
from ....format.weights import blob_array
from ....ops import recurrent as ops
from ... import probe
from ...builder import Builder
from ...registry import lowers
from ...values import Stored, Value

_GRU_FIELDS = "gate_weight", "gate_bias", "candidate_weight", "candidate_bias"


@lowers(OpType.LSTM, OpType.RNN)
def lstm(b: Builder, p: LSTM, x: Value, *rest: Value) -> tuple[Value, ...]:
    is_lstm = b.op.type == OpType.LSTM
    if is_lstm and len(rest) < 2:
        return (_caffe_lstm(b, p, x),)
    if not 3 <= len(rest) <= 4 + is_lstm:
        raise ValueError(f"this op type does not take {len(rest) + 1} inputs")
    w, r, bias = (b.as_weight(weight) for weight in rest[:3])
    if w.rank != 3 or r.rank != 3 or w.meta.shape[0] not in (1, 2) or r.meta.shape[2] != p.output_count:
        raise ValueError(f"its weights do not fit one or two directions of {p.output_count} units")
    shape = _probe_layer(ops.onnx_layer)
    return b.call_many(ops.onnx_layer, "lstm" if is_lstm else "rnn", x, w, r, bias, *rest[3:], probe=shape)


@lowers(OpType.RNNSequenceGRU)
def gru(b: Builder, p: RNNParam, x: Value, *rest: Value) -> tuple[Value, ...]:
    if not rest:
        return tuple(_first_gru(b, p, x, side) for side in ("fw", "bw")[: 1 + p.is_bidirectional_rnn])
    count = 10 if p.is_bidirectional_rnn else 5
    if len(rest) < count:
        raise ValueError(f"it needs {count} weights and biases as inputs, got {len(rest)}")
    cell = "gru" if p.linear_before_reset else "gru_reset_first"
    weights, state = [b.as_weight(w) for w in rest[:count]], rest[-1] if len(rest) > count else None
    results = b.call_many(ops.onnx_gru, cell, x, weights, state, probe=_probe_layer(ops.onnx_gru))
    return results if p.keep_all_outputs else results[1:]


@lowers(OpType.LSTMBlockCell)
def lstm_block_cell(
    b: Builder, p: LSTMBlockCell, x: Value, cell: Value, hidden: Value, weight: Value, *rest: Value
) -> tuple[Value, ...]:
    if len(rest) != 4:
        raise ValueError(f"this op type does not take {len(rest) + 4} inputs")
    peepholes = [b.as_weight(w) for w in rest[:3]] if p.use_peephole else None
    weights = b.as_weight(weight), b.as_weight(rest[3]), peepholes
    return b.call_many(ops.lstm_block_cell, x, cell, hidden, *weights, p.forget_bias, p.cell_clip)


def _caffe_lstm(b: Builder, p: LSTM, x: Value) -> Value:
    if p.output_count < 1 or p.weight_i is None or x.rank != 4:
        raise ValueError("it needs weights, a positive number of units and an input of rank 4")
    w, r, bias = (_stored(b, p, field) for field in ("weight_i", "weight_h", "bias"))

    def shape(x: Tensor, *rest: object) -> Tensor:
        y = ops.caffe_lstm(x[:, :1], *rest)  # type: ignore[arg-type]
        return probe.meta((*x.shape[:2], *y.shape[2:]))

    return b.call(ops.caffe_lstm, x, w, r, bias, p.output_count, probe=shape)


def _first_gru(b: Builder, p: RNNParam, x: Value, side: str) -> Value:
    """Before 1.1.6 the weights were in the table, and the batch came first."""
    weights = [_stored(b, p, f"{side}_{field}") for field in _GRU_FIELDS]
    if None in weights:
        raise ValueError("it has no weights, neither stored nor as inputs")

    def shape(x: Tensor, weights: list[Tensor], reverse: bool, keep_all: bool) -> Tensor:
        last = ops.tensorflow_gru(x[:, :1], weights, reverse, False)
        return probe.meta((*x.shape[:2], last.shape[1])) if keep_all else last

    return b.call(ops.tensorflow_gru, x, weights, side == "bw", p.keep_all_outputs, probe=shape)


def _stored(b: Builder, p: object, field: str) -> Value | None:
    blob: Blob | None = getattr(p, field)
    if blob is None or not len(blob.float32s):
        return None
    return b.parameter(Stored(field, blob_array(blob)))


def _probe_layer(layer: probe.Probe) -> probe.Probe:
    """Run one step, however many there are."""

    def shape(cell: str, x: Tensor, *rest: object) -> tuple[Tensor, ...]:
        if x.ndim != 3:
            raise ValueError(f"expected (steps, batch, features), got shape {list(x.shape)}")
        y, *last = layer(cell, x[:1], *rest)
        return probe.meta((x.shape[0], *y.shape[1:]), torch.float32), *last

    return shape
