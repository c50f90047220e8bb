"""Time the core operators beside MNN and, forward and backward, beside torch's nearest op.

    python -m benchmarks.core_ops [--threads 2] [--rounds 15] [--no-compile] [--only Resize] [--quick]

The first table also times a plain copy of the bytes that an op writes.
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
TRAINING_SHAPE = (8, 32, 64, 64)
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


def training_workloads():
    """Name, our module, and the nearest that torch has. Each takes ``TRAINING_SHAPE``."""
    import torch
    import torch.nn.functional as F

    from mnn_torch import ops

    def interpolate(mode, **options):
        return partial(F.interpolate, mode=mode, **options)

    blocks = [2, 2]
    return [
        ("Scale", ops.Scale(32), torch.nn.BatchNorm2d(32).eval()),
        ("Resize x2", ops.Resize(2, 2), interpolate("bilinear", scale_factor=2)),
        ("Resize x0.7", ops.Resize(0.7, 0.7), interpolate("bilinear", scale_factor=0.7)),
        ("Interp, nearest to 100", ops.Interp(100, mode="nearest"), interpolate("nearest", size=100)),
        ("Interp, bicubic x2", ops.Interp(128, mode="bicubic"), interpolate("bicubic", size=128)),
        ("DepthToSpace", ops.DepthToSpace(2), torch.nn.PixelShuffle(2)),
        ("SpaceToDepth", ops.SpaceToDepth(2), torch.nn.PixelUnshuffle(2)),
        ("SpaceToBatchND", ops.SpaceToBatchND(blocks), torch.nn.PixelUnshuffle(2)),
        ("BatchToSpaceND", ops.BatchToSpaceND(blocks), torch.nn.PixelShuffle(2)),
    ]


def forward_and_backward(function, *inputs):
    """A call that runs ``function``, and takes the gradients of its inputs and weights."""
    import torch

    inputs = [x.detach().requires_grad_() for x in inputs]
    sources = [*inputs, *getattr(function, "parameters", list)()]
    gradient = torch.rand_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), sources, gradient)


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


def arguments(description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile and optimize")
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    parser.add_argument("--quick", action="store_true", help="three rounds, and no compiling")
    args = parser.parse_args()
    if args.quick:
        args.rounds, args.no_compile = 3, True
    return args


def training_table(args):
    import torch

    print("\nForward and backward: milliseconds, and torch's time over ours with its quartiles.\n")
    print("| Op | Storage | torch | eager | ratio |\n" + "| --- " * 5 + "|")
    for name, module, peer in training_workloads():
        for storage in (torch.channels_last, torch.contiguous_format) if args.only in name else ():
            x = torch.rand(TRAINING_SHAPE).contiguous(memory_format=storage)
            sides = {"torch": forward_and_backward(peer, x), "eager": forward_and_backward(module, x)}
            times = race({key: partial(burst, step) for key, step in sides.items()}, args.rounds)
            cells = name, str(storage).removeprefix("torch.").removesuffix("_format")
            theirs = f"{statistics.median(times['torch']) * 1e3:.3f}"
            print(
                "| " + " | ".join([*cells, theirs, cell(times["eager"], times["torch"])]) + " |", flush=True
            )


def inference_table(args):
    import torch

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


def main():
    import torch

    args = arguments(__doc__)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    inference_table(args)
    training_table(args)


if __name__ == "__main__":
    from benchmarks import core_ops  # The child finds its functions by this name.

    core_ops.main()
