"""Time the core operators beside MNN and beside a plain copy of the bytes that they write.

    python -m benchmarks.core_ops [--threads 2] [--rounds 15] [--no-compile]

Each side works in its own layouts, without the cost of getting data in or out: MNN's NC4HW4 stands beside
``channels_last``, and a graph with NCHW at both ends beside contiguous tensors.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import mnn_torch
from mnn_torch.format import schema, write
from mnn_torch.format.blobs import make_blob
from mnn_torch.format.builder import NetBuilder
from mnn_torch.format.schema import DataFormat, OpType
from mnn_torch.runtime import MNNProcess

SHAPE = (1, 64, 128, 128)
BURST = 0.02  # Seconds of calls per turn.
PAUSE = 0.02  # Lets the last contender's threads stop spinning.


def workloads():
    """Name, input shape, our module, and the same op for MNN."""
    import torch

    from mnn_torch import ops

    scale = ops.Scale(64).requires_grad_(False)
    weight, bias = scale.weight.copy_(torch.rand(64)).numpy(), scale.bias.copy_(torch.rand(64)).numpy()
    blocks = schema.SpaceBatch(block_shape=make_blob([2, 2]), padding=make_blob([[0, 0], [0, 0]]))
    corners = schema.Interp(output_width=257, output_height=257, resize_type=2, align_corners=True)
    return [
        ("Scale", SHAPE, scale, OpType.Scale, schema.Scale(channels=64, scale_data=weight, bias_data=bias)),
        ("Resize x2", SHAPE, ops.Resize(2, 2), OpType.Resize, schema.Resize(x_scale=2, y_scale=2)),
        (
            "DepthToSpace",
            SHAPE,
            ops.DepthToSpace(2),
            OpType.DepthToSpace,
            schema.DepthSpaceParam(block_size=2),
        ),
        ("SpaceToBatchND", SHAPE, ops.SpaceToBatchND([2, 2]), OpType.SpaceToBatchND, blocks),
        ("BatchToSpaceND", (4, 64, 64, 64), ops.BatchToSpaceND([2, 2]), OpType.BatchToSpaceND, blocks),
        (
            "Interp 21x33x33 to 257",
            (1, 21, 33, 33),
            ops.Interp(257, coordinates="align_corners"),
            OpType.Interp,
            corners,
        ),
    ]


def model_bytes(shape, kind, table, layout):
    steps = [(kind, table)]
    if layout == DataFormat.NCHW and kind == OpType.Scale:  # MNN's Scale needs packed storage.
        pack = schema.TensorConvertInfo(source=layout, dest=DataFormat.NC4HW4)
        unpack = schema.TensorConvertInfo(source=DataFormat.NC4HW4, dest=layout)
        steps = [(OpType.ConvertTensor, pack), *steps, (OpType.ConvertTensor, unpack)]
    b = NetBuilder()
    x = b.input("t0", shape, layout)
    for step, main in steps:
        x = b.add(step, main, x, name=f"t{x + 1}")
    return write(b.net())


def burst(function):
    """The fastest call of one turn, which other load on the machine disturbs least."""
    function()
    times = []
    while len(times) < 5 or sum(times) < BURST:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


_session = []


def mnn_open(path, x, threads):
    """In the child: open a session that holds ``x``, and return its result."""
    import MNN

    def host(array):
        return MNN.Tensor(array.shape, MNN.Halide_Type_Float, array, MNN.Tensor_DimensionType_Caffe)

    interpreter = MNN.Interpreter(path)
    session = interpreter.createSession({"numThread": threads})
    _session[:] = interpreter, session
    interpreter.getSessionInput(session).copyFrom(host(x))
    interpreter.runSession(session)
    output = interpreter.getSessionOutput(session)
    copy = host(np.zeros(output.getShape(), np.float32))
    output.copyToHostTensor(copy)
    return np.array(copy.getNumpyData())


def mnn_burst():
    interpreter, session = _session
    return burst(partial(interpreter.runSession, session))


def race(contenders, rounds):
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, turn in contenders.items():
            time.sleep(PAUSE)
            times[name].append(turn())
    return times


def cell(times, reference):
    ratios = [theirs / ours for theirs, ours in zip(reference, times, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4)
    return f"{statistics.median(times) * 1e3:.3f} | **{median:.2f}** ({low:.2f} to {high:.2f})"


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--only", default="", help="run the ops whose names contain this")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    ours = ["eager"] if args.no_compile else ["eager", "torch.compile", "optimize"]
    print(f"Milliseconds, and MNN's time over ours with its quartiles; {args.threads} threads.\n")
    print("| Op | Storage | copy | MNN | " + " | ".join(f"{name} | ratio" for name in ours) + " |")
    print("| --- " * (4 + 2 * len(ours)) + "|")
    storages = {
        "channels_last": (torch.channels_last, DataFormat.NC4HW4),
        "contiguous": (torch.contiguous_format, DataFormat.NCHW),
    }
    with MNNProcess() as mnn, tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        path = Path(folder, "op.mnn")
        for name, shape, module, kind, table in workloads():
            for storage, (memory_format, layout) in storages.items() if args.only in name else ():
                x = torch.rand(shape)
                path.write_bytes(model_bytes(shape, kind, table, layout))
                expected = torch.from_numpy(mnn.call(mnn_open, str(path), x.numpy(), args.threads))
                x = x.contiguous(memory_format=memory_format)
                torch.compiler.reset()
                functions = {"eager": module}
                if not args.no_compile:
                    functions["torch.compile"] = torch.compile(module, fullgraph=True, dynamic=False)
                    functions["optimize"] = mnn_torch.optimize(module, x, progress=False)
                contenders = {"copy": partial(burst, expected.clone), "MNN": partial(mnn.call, mnn_burst)}
                for key in ours:
                    torch.testing.assert_close(functions[key](x), expected, rtol=0, atol=2e-6)
                    contenders[key] = partial(burst, partial(functions[key], x))
                times = race(contenders, args.rounds)
                plain = [f"{statistics.median(times[key]) * 1e3:.3f}" for key in ("copy", "MNN")]
                cells = [name, storage, *plain, *(cell(times[key], times["MNN"]) for key in ours)]
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    from benchmarks import core_ops  # The child finds its functions by this name.

    core_ops.main()
