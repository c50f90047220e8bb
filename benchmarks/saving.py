"""Time files that ``save`` traced in MNN, beside what else there is for the same job.

    python -m benchmarks.saving [--threads 2] [--rounds 15] [--only resnet] [--quick] [--counts]

| Rows | Ours | The other file |
| --- | --- | --- |
| Core ops | The module, saved | The op alone, with NCHW at both ends |
| ImageProcess | The same, from 720p | Through ONNX and MNN's converter |
| Published models, if ``MNN_TORCH_CORPUS`` names them | Imported, wrapped and saved | The original |
| Pretrained models | Saved with the same free sizes, and for one sample | Through ONNX and MNN's converter |

``--quick`` leaves out the pretrained models and most published ones. ``--counts`` lists ops instead of times.
"""

import argparse
import math
import os
import random
import statistics
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path

from benchmarks import core_ops
from mnn_torch.format import open_model
from mnn_torch.format.interface import input_ops, output_names
from mnn_torch.format.schema import DataFormat, OpType, TensorConvertInfo
from mnn_torch.runtime import MNNProcess, jobs

SECONDS = 0.2
"""For each round that is asked for. Quick models fill it with more."""


def mnn_open(path, arrays, threads):
    """In the child: a call of a file, loaded with MNN's default settings."""
    import MNN

    net = open_model(path).net
    ports = {net.tensor_name[op.output_indexes[0]]: op.main.dformat.name for op in input_ops(net)}
    manager = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": threads},))
    module = MNN.nn.load_module_from_file(path, list(ports), list(output_names(net)), runtime_manager=manager)
    inputs = [jobs.to_variable(x, layout) for x, layout in zip(arrays, ports.values(), strict=True)]
    for x in inputs:
        x.fix_as_const()  # Otherwise each call packs them again.
    if not module.forward(inputs):
        raise RuntimeError("the model does not run")
    return lambda kept=manager: module.forward(inputs)


def mnn_race(paths, arrays, threads, rounds):
    """In the child: each file's best time in every round.

    The machine's speed drifts, and the order of loading moves a time by a few percent. So each file is loaded
    early and late, and the copies take short turns in a random order.
    """
    calls = [mnn_open(path, arrays, threads) for path in (*paths, *paths[::-1])]
    found, order, end = [], random.Random(0), time.perf_counter() + SECONDS * rounds
    while len(found) < rounds or time.perf_counter() < end:
        times = [math.inf] * len(paths)
        for i in order.sample(range(len(calls)), len(calls)):
            own = min(i, len(calls) - 1 - i)
            times[own] = min(times[own], *timeit.repeat(calls[i], number=1, repeat=2))
        found.append(times)
    return list(zip(*found, strict=True))


def core_rows(folder, wanted):
    import torch

    from mnn_torch.format import write
    from mnn_torch.format.builder import NetBuilder

    for name, shape, module, kind, table in core_ops.workloads():
        if wanted(name):
            b = NetBuilder()
            x = b.input("x", shape)
            packs = kind not in (OpType.DepthToSpace, OpType.SpaceToDepth)
            x = b.add(OpType.ConvertTensor, TensorConvertInfo(dest=DataFormat.NC4HW4), x) if packs else x
            x = b.add(kind, table, x)
            x = b.add(OpType.ConvertTensor, TensorConvertInfo(), x) if packs else x
            (other := folder / "other.mnn").write_bytes(write(b.net([x])))
            yield name, module, (torch.rand(shape),), {}, other


def image_rows(folder, wanted):
    import torch

    from benchmarks.cache import convert_once
    from mnn_torch import ops

    if wanted("ImageProcess"):
        module = ops.ImageProcess(
            224, source_format="BGR", mean=127.5, normal=1 / 127.5, output_layout="NCHW"
        )
        frame = torch.randint(256, (1, 720, 1280, 3), dtype=torch.uint8)
        other = convert_once("image-process-720p", lambda: module, {"frame": frame}, opset_version=17)
        yield "ImageProcess", module, (frame,), {}, other


def published_rows(folder, wanted):
    import torch

    import mnn_torch
    from tests.support import corpus

    for name, entry in corpus.MANIFEST.items():
        if entry["group"] != "no-oracle" and wanted(name):
            arrays = corpus.inputs(name)
            model = mnn_torch.load(
                corpus.path(name), input_shapes={key: x.shape for key, x in arrays.items()}
            )
            wrapper = torch.nn.Module()
            wrapper.model, wrapper.forward = model, lambda *inputs, model=model: model(*inputs)
            inputs = tuple(torch.from_numpy(arrays[spec.name]) for spec in model.input_specs)
            yield name, wrapper, inputs, {}, corpus.path(name)


def pretrained_rows(folder, wanted):
    from torch.export import Dim

    from benchmarks import pretrained

    for name in filter(wanted, ("resnet-50", "vit-base", "minilm-l6")):
        entry, other, module = (
            pretrained.MODELS[name],
            pretrained.converted(name),
            pretrained.source_model(name),
        )
        inputs, axes = tuple(entry.inputs().values()), range(len(entry.free_axes))
        yield name, module, inputs, {"dynamic_shapes": [dict.fromkeys(axes, Dim.AUTO)] * len(inputs)}, other
        if name != "resnet-50":
            module.model.set_attn_implementation("sdpa")
            yield f"{name}, one sample", module, inputs, {}, other


def histogram(path):
    return Counter(
        op.type.name for op in open_model(path).net.oplists if op.type not in (OpType.Const, OpType.Input)
    )


def timed(paths, inputs, args):
    arrays = [x.int().numpy() if x.dtype.itemsize == 8 else x.numpy() for x in inputs]
    with MNNProcess(timeout=1800) as process:
        ours, theirs = process.call(mnn_race, list(map(str, paths)), arrays, args.threads, args.rounds)
    return f"{statistics.median(theirs) * 1e3:.3f} | {core_ops.cell(ours, theirs)}"


def main():
    import mnn_torch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    parser.add_argument("--quick", action="store_true", help="three rounds, and only the small models")
    parser.add_argument("--counts", action="store_true", help="list the ops that differ, and time nothing")
    args = parser.parse_args()
    args.rounds = 3 if args.quick else args.rounds
    groups = {core_rows: "", image_rows: ""}
    groups |= (
        {published_rows: "ultraface" if args.quick else ""} if os.environ.get("MNN_TORCH_CORPUS") else {}
    )
    groups |= {} if args.quick else {pretrained_rows: ""}
    last = (
        ["Ops, ours less the other's"]
        if args.counts
        else ["The other, ms", "Ours, ms", "The other's over ours"]
    )
    header = ["Model", "Our bytes", "Over the other's", *last]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        for rows, part in groups.items():
            for name, module, inputs, options, other in rows(
                folder, lambda x, part=part: args.only in x and part in x
            ):
                size = mnn_torch.save(module, path := folder / "ours.mnn", inputs, **options).size
                if args.counts:
                    ours, theirs = histogram(path), histogram(other)
                    changes = [
                        f"{kind} {ours[kind] - theirs[kind]:+}"
                        for kind in ours | theirs
                        if ours[kind] != theirs[kind]
                    ]
                    result = f"{ours.total()} for {theirs.total()}: {', '.join(changes)}"
                else:
                    result = timed((path, other), inputs, args)
                print(f"| {name} | {size:,} | {size / other.stat().st_size:.3f} | {result} |", flush=True)


if __name__ == "__main__":
    from benchmarks import saving  # The child finds its functions by this name.

    saving.main()
