"""LSTM, RNN, GRU and LSTMBlockCell."""

import numpy as np

from mnn_torch.format.schema import LSTM, LSTMBlockCell, OpType, RNNParam
from mnn_torch.format.weights import make_blob
from tests.cases.case import Case, const, floats

STEPS, BATCH, FEATURES, UNITS = 4, 2, 5, 3
X, OTHER_X = floats(STEPS, BATCH, FEATURES), floats(6, 3, FEATURES)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def onnx_layer(op, directions, states, **options):
    width = UNITS * (4 if op == OpType.LSTM else 1)
    weights = floats(directions, width, FEATURES), floats(directions, width, UNITS), floats(directions, width)
    first, other = ([floats(directions, n, UNITS, seed=i + 1) for i in range(states)] for n in (BATCH, 3))
    return Case(
        op,
        LSTM(output_count=UNITS),
        [X, *map(const, weights), *first],
        label=f"{directions}_ways_{states}_states",
        outputs=3 if op == OpType.LSTM else 2,
        resized=[OTHER_X, *other],
        **options,
    )


def caffe_lstm(label, layout="NC4HW4", **options):
    w, r, width = floats(4 * UNITS * FEATURES), floats(4 * UNITS * UNITS), 4 * UNITS
    fields = {
        "apart": {"weight_i": w, "weight_h": r, "bias": floats(width)},
        "two_biases": {"weight_i": w, "weight_h": r, "bias": floats(2 * width)},
        "joined": {"weight_i": np.concatenate([w, r, floats(2 * width)])},
    }[label]
    table = LSTM(output_count=UNITS, **{key: make_blob(value) for key, value in fields.items()})
    x, other = floats(BATCH, 7, 1, FEATURES), floats(3, 6, 1, FEATURES)
    return Case(OpType.LSTM, table, [x], layout, label=label, resized=[other], **options)


def gru_weights(seed):
    rows = FEATURES + UNITS
    shapes = (rows, 2 * UNITS), (1, 2 * UNITS), (rows, UNITS), (1, UNITS), (1, 3 * UNITS)
    return [floats(*shape, seed=seed) for shape in shapes]


def gru(label, directions=1, linear=True, keep=True, state=False, outputs=1, **options):
    table = RNNParam(
        num_units=UNITS,
        is_bidirectional_rnn=directions == 2,
        linear_before_reset=linear,
        keep_all_outputs=keep,
    )
    weights = [const(w) for seed in range(directions) for w in gru_weights(seed)]
    first, other = ([floats(directions, n, UNITS)] * state for n in (BATCH, 3))
    operands, resized = [X, *weights, *first], [OTHER_X, *other]
    return Case(
        OpType.RNNSequenceGRU, table, operands, label=label, outputs=outputs, resized=resized, **options
    )


def first_gru(keep, **options):
    """MNN no longer reads this form, so the reference is the definition of TensorFlow's GRUCell."""
    names = "gate_weight", "gate_bias", "candidate_weight", "candidate_bias"
    sides = {side: gru_weights(seed)[:4] for seed, side in enumerate(("fw", "bw"))}
    blobs = {f"{s}_{n}": make_blob(w) for s in sides for n, w in zip(names, sides[s], strict=True)}

    def direction(x, gate, gate_bias, candidate, bias):
        h, steps = np.zeros((len(x), UNITS)), []
        for row in x.transpose(1, 0, 2):
            r, u = np.split(sigmoid(np.hstack([row, h]) @ gate + gate_bias), 2, 1)
            h = u * h + (1 - u) * np.tanh(np.hstack([row, r * h]) @ candidate + bias)
            steps.append(h)
        return np.stack(steps, 1) if keep else h

    return Case(
        OpType.RNNSequenceGRU,
        RNNParam(num_units=UNITS, is_bidirectional_rnn=True, keep_all_outputs=keep, **blobs),
        [X],
        label=f"first_keep_{keep}",
        outputs=2,
        reference=lambda x: (direction(x, *sides["fw"]), direction(x[:, ::-1], *sides["bw"])),
        resized=[OTHER_X],
        **options,
    )


def block_cell(label, table, **options):
    weights = (
        floats(FEATURES + UNITS, 4 * UNITS),
        *(floats(UNITS, seed=i) for i in range(3)),
        floats(4 * UNITS),
    )
    given, other = ([floats(n, FEATURES), floats(n, UNITS), floats(n, UNITS, seed=1)] for n in (BATCH, 4))
    operands = [*given, *map(const, weights)]
    return Case(OpType.LSTMBlockCell, table, operands, label=label, outputs=7, resized=other, **options)


def peephole_cell(x, cell, hidden, weight, to_input, to_forget, to_output, bias):
    """TensorFlow's definition. MNN crashes with a clip, and does not broadcast the peepholes over a batch."""
    i, candidate, f, o = np.split(np.hstack([x, hidden]) @ weight + bias, 4, 1)
    i, f, candidate = sigmoid(i + cell * to_input), sigmoid(f + 1 + cell * to_forget), np.tanh(candidate)
    cell = np.clip(candidate * i + cell * f, -0.4, 0.4)
    o = sigmoid(o + cell * to_output)
    return i, cell, f, o, candidate, np.tanh(cell), np.tanh(cell) * o


VARIATION = {"parity_only": True}

CASES = [
    onnx_layer(OpType.LSTM, 2, 2),
    onnx_layer(OpType.LSTM, 1, 0, **VARIATION),
    onnx_layer(OpType.LSTM, 2, 0, **VARIATION),
    onnx_layer(OpType.RNN, 1, 1),
    onnx_layer(OpType.RNN, 2, 1, **VARIATION),
    onnx_layer(OpType.RNN, 2, 0, **VARIATION),
    caffe_lstm("apart"),
    caffe_lstm("two_biases", **VARIATION),
    caffe_lstm("joined", **VARIATION),
    gru("linear", state=True, outputs=2),
    gru("reset_first", linear=False, outputs=2),
    gru("two_ways", directions=2, state=True, **VARIATION),
    gru("last_only", directions=2, linear=False, keep=False, **VARIATION),
    first_gru(True),
    first_gru(False, **VARIATION),
    block_cell("peepholes", LSTMBlockCell(cell_clip=0.4, use_peephole=True), reference=peephole_cell),
    block_cell("plain", LSTMBlockCell(cell_clip=-1.0, forget_bias=0.5), **VARIATION),
]
