"""Small models built from records, shared by the format tests and the fuzzer."""

from dataclasses import replace

import numpy as np

from mnn_torch.format import MNNError, open_model, read, write
from mnn_torch.format import schema as s
from mnn_torch.format.external import inline
from mnn_torch.format.graphs import all_ops
from mnn_torch.format.slots import PARAMETERS, Kind, slots
from mnn_torch.format.weights import (
    blob_array,
    conv_codes,
    conv_weight,
    encode_conv,
    has_codes,
    make_blob,
    reencode_conv,
    storage,
)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def chain(*layers, shape=(1, 4, 3, 5)):
    """A network from "x" to "y" through (type, parameter) pairs."""
    ops = [s.Op(type=s.OpType.Input, name="x", main=s.Input(dims=shape), output_indexes=(0,))]
    for i, (kind, p) in enumerate(layers):
        ops.append(s.Op(type=kind, name=f"layer{i}", main=p, input_indexes=(i,), output_indexes=(i + 1,)))
    names = ["x", *(f"t{i}" for i in range(1, len(layers))), "y"]
    return s.Net(oplists=ops, tensor_name=names, output_name=["y"])


def conv(inputs=4, outputs=6, kernel=1, group=1, **fields):
    common = s.Convolution2DCommon(
        input_count=inputs, output_count=outputs, kernel_x=kernel, kernel_y=kernel, group=group
    )
    weight = fields.pop("weight", () if fields else floats(outputs * inputs // group * kernel**2))
    return s.Convolution2D(common=common, weight=weight, bias=np.zeros(outputs, np.float32), **fields)


def conv_net(p, kind=s.OpType.Convolution):
    return chain((kind, p), shape=(1, p.common.input_count, 3, 5))


def constant_net(blob):
    """A network that adds a constant, untagged, to its input."""
    return s.Net(
        tensor_name=["x", "constant", "plain", "y"],
        output_name=["y"],
        oplists=[
            s.Op(
                type=s.OpType.Input, main=s.Input(dims=(1,), dformat=s.DataFormat.NCHW), output_indexes=(0,)
            ),
            s.Op(type=s.OpType.Const, main=blob, output_indexes=(1,)),
            s.Op(
                type=s.OpType.ConvertTensor,
                main=s.TensorConvertInfo(),
                input_indexes=(1,),
                output_indexes=(2,),
            ),
            s.Op(type=s.OpType.BinaryOp, main=s.BinaryOp(), input_indexes=(2, 0), output_indexes=(3,)),
        ],
    )


def pruned(*shape, seed=0):
    """Weights of which about one in twenty is not zero."""
    return floats(*shape, seed=seed) * (np.random.default_rng(seed + 1).random(shape) < 0.05)


def encodings():
    """A 1x1 convolution from 64 to 6 channels in each encoding, by name."""
    p = conv(64)
    found = {name: encode_conv(p, p.weight, name) for name in ("float32", "fp16", "int2", "int3", "int8")}
    found["symmetric blocks"] = encode_conv(p, p.weight, 4, symmetric=True, block=32)
    found["half scales"] = encode_conv(p, p.weight, 5, half_scales=True)
    for name, symmetric in (("sparse", False), ("sparse symmetric", True)):
        dense = encode_conv(p, p.weight, 8, symmetric=symmetric)
        q = dense.quan_parameter
        # A valid stream with no entries, for the encoder to follow.
        empty = np.array([2, 6, 0, 64, 0, 0, 0, 0, 0, 2, 2, -128, 127], np.int8)
        found[name] = reencode_conv(
            replace(dense, quan_parameter=replace(q, type=2, buffer=empty)), pruned(384)
        )
    codes = np.random.default_rng(0).integers(-128, 128, 384).astype(np.int8)
    found["raw"] = conv(64, quan_parameter=s.IDSTQuan(type=4, buffer=codes, alpha=floats(12) / 50))
    index = np.arange(1, 384, 7, dtype=np.uint32)
    counts = {"NNZElement": 55, "blockNumber": 55, "sparseBlockKernel": 1, "sparseBlockOC": 1}
    found["indexed"] = conv(
        64,
        quan_parameter=s.IDSTQuan(index=index, alpha=floats(55), weight_size=384),
        sparse_parameter=s.SparseCommon(args=[s.Attribute(key=key, i=n) for key, n in counts.items()]),
    )
    return found


def filled(table, rng, depth=2):
    """A record with no field at its default."""

    def number(slot):
        return not slot.default if slot.element is bool else slot.element(int(rng.integers(7, 100)))

    values = {}
    for slot in slots(table):
        match slot.kind:
            case Kind.SCALAR:
                values[slot.name] = number(slot)
            case Kind.NUMBERS:
                values[slot.name] = (number(slot), number(slot))
            case Kind.ARRAY:
                values[slot.name] = rng.integers(1, 100, 3).astype(slot.element)
            case Kind.STRING:
                values[slot.name] = f"名{slot.name}"
            case Kind.STRINGS:
                values[slot.name] = ["", slot.name]
            case Kind.TABLE if depth:
                values[slot.name] = filled(slot.element, rng, depth - 1)
            case Kind.TABLES if depth:
                values[slot.name] = [filled(slot.element, rng, depth - 1)]
    return table(**values)


def samples():
    """Files that between them use every table and every encoding."""
    rng = np.random.default_rng(0)
    nets = [conv_net(p) for p in encodings().values()]
    nets += [chain((s.OpType.Extra, filled(table, rng))) for table in PARAMETERS.values()]
    for dtype in (np.float32, np.float16, np.int32, np.uint8, np.int8):
        nets += [chain((s.OpType.Const, make_blob(np.ones((2, 3, 2), dtype), tag))) for tag in s.DataFormat]
    return [write(net) for net in (*nets, filled(s.Net, rng, 4))]


def exercise(data):
    """Do all that the format layer does with a file. Only MNNError may come out of a bad one."""
    try:
        net = open_model(data).net
    except MNNError as error:
        assert str(error).isprintable()
        net = read(data)
        inline(net, lambda path, offset, size: data.ljust(4096)[: min(size, 4096)])
    for op in all_ops(net):
        assert storage(op)
        if isinstance(op.main, s.Blob):
            assert blob_array(op.main).shape == tuple(max(dim, 0) for dim in op.main.dims)
        if isinstance(op.main, s.Convolution2D):
            weight = conv_weight(op.main)
            assert weight.dtype == np.float32 and weight.ndim == 1
            if has_codes(op.main):
                assert conv_codes(op.main).q.size == weight.size
            if weight.size < 10_000:
                assert conv_weight(reencode_conv(op.main, weight[::-1])).size == weight.size
    assert read(write(net)) == net
