"""Time whole models beside MNN, ONNX Runtime and OpenVINO.

    python -m benchmarks.models [--threads 2] [--only NAME ...] [--sides SIDE ...] [--chart docs/speed.png]

The contenders' outputs must agree with MNN's. Then they take turns, each in a process of its own that is
stopped while the others run. It needs Linux, the extras ``bench`` and ``pretrained``, OpenVINO, and
``MNN_TORCH_CORPUS`` naming the folder of the published models.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import mnn_torch
from benchmarks import contenders, pretrained, recurrent
from benchmarks.cache import CACHE
from mnn_torch.checking.metrics import relative_error
from mnn_torch.runtime import MNNProcess, MNNRuntimeError
from tests.support import corpus

FLOAT = sorted(name for name, entry in corpus.MANIFEST.items() if entry["group"] in ("basic", "advanced"))
GROUPS = {
    "Tuned on": FLOAT[::2],
    "Not tuned on": FLOAT[1::2],
    "Large": ["resnet-50", "resnet-50 x8", "minilm-l6", "minilm-l6 x8"],
    "Int8": [name for name, entry in corpus.MANIFEST.items() if entry["group"] == "int8"],
    "Recurrent": list(recurrent.MODELS),
}
PEERS = ("onnxruntime", "openvino")
SIDES = (*PEERS, "eager", "avx2", "optimised")
_TURN = 0.1


def job_for(label, threads, sides):
    """All that a contender needs to run a model."""
    name, _, batch = label.partition(" x")
    if name in corpus.MANIFEST:
        path, onnx_path = corpus.path(name), CACHE / f"{name}.onnx"
    else:
        path = (pretrained if name in pretrained.MODELS else recurrent).converted(name)
        onnx_path = path.with_suffix(".onnx")
    model = mnn_torch.load(path)
    inputs = model.example_inputs()
    if name in pretrained.MODELS:
        given = pretrained.MODELS[name].inputs(int(batch or 1))
        if "attention_mask" in given:
            given["attention_mask"].fill_(1)  # Masked tokens give MNN denormal numbers, which slow it down.
        inputs = [given[spec.name].to(spec.dtype) for spec in model.input_specs]
    elif name in corpus.MANIFEST:
        inputs = [torch.from_numpy(corpus.inputs(name)[spec.name]) for spec in model.input_specs]
        if set(PEERS) & set(sides) and not onnx_path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            mnn_torch.export_onnx(
                model, onnx_path, tuple(inputs), free_batch=False, free_sizes=False, progress=False
            )
    return SimpleNamespace(
        path=str(path),
        onnx_path=str(onnx_path),
        threads=threads,
        mutable=name == "lstm",  # With fixed shapes, MNN gets the stacked LSTM wrong.
        inputs={spec.name: x.numpy() for spec, x in zip(model.input_specs, inputs, strict=True)},
        layouts=[spec.layout for spec in model.input_specs],
        outputs=[spec.name for spec in model.output_specs],
    )


def measure(label, threads, sides, rounds):
    """For each side: the time of a call in each round, the time to its first result, and its peak memory."""
    job, results, children, outputs = job_for(label, threads, sides), {}, {}, {}
    with contextlib.ExitStack() as stack:
        for side in sides:
            child = stack.enter_context(MNNProcess(timeout=1800))
            try:
                outputs[side], start, _, memory = child.call(contenders.start, getattr(contenders, side), job)
            except MNNRuntimeError as error:
                if side not in PEERS:
                    raise
                print(f"{side} cannot run {label}: {error}", file=sys.stderr)
                continue
            children[side] = child, child.call(os.getpid)
            os.kill(children[side][1], signal.SIGSTOP)
            if agree(label, outputs[side], outputs["mnn"]):
                results[side] = SimpleNamespace(times=[], start=start, memory=memory)
            elif side not in PEERS:
                raise SystemExit(f"{side} and MNN disagree on {label}")
        for _ in range(rounds):
            for side, result in results.items():
                child, process = children[side]
                os.kill(process, signal.SIGCONT)
                result.times.append(child.call(contenders.turn, _TURN))
                os.kill(process, signal.SIGSTOP)
    for result in results.values():
        ratios = np.divide(results["mnn"].times, result.times)
        result.low, result.ratio, result.high = np.percentile(ratios, [25, 50, 75])
    return results


def agree(label, actual, expected):
    for a, b in zip(map(torch.tensor, actual), map(torch.tensor, expected), strict=True):
        if label == "wechat-qr-superres-caffe":  # MNN reads its last 895 pixels from past a tensor's end.
            a, b = a.flatten()[: 447 * 447], b.flatten()[: 447 * 447]
        if label in GROUPS["Int8"]:
            if torch.cosine_similarity(a.flatten(), b.flatten(), dim=0) < 0.99:
                return False
        elif relative_error(a, b) > 2e-3:  # Winograd moves MNN's own results.
            return False
    return True


def columns(results, sides):
    """MNN's time over each side's, then the faster peer's time over ours."""
    ratios = [results[side].ratio if side in results else None for side in sides]
    peers = [results[side].ratio for side in PEERS if side in results]
    return [*ratios, results["optimised"].ratio / max(peers) if peers and "optimised" in results else None]


def cells(values):
    return " | ".join("" if x is None else f"{x:.2f}" for x in values)


def row(label, results, sides):
    milliseconds = statistics.median(results["mnn"].times) * 1e3
    ours = [results[side] for side in ("eager", "optimised") if side in results]
    memory = " / ".join(f"{x.memory / 1e6:.0f}" for x in ours)
    start = f"{ours[-1].start:.1f}" if ours else ""
    return f"| {label} | {milliseconds:.3g} | {cells(columns(results, sides))} | {start} | {memory} |"


def means(title, rows, sides):
    table = zip(*(columns(results, sides) for results in rows), strict=True)
    values = [statistics.geometric_mean(known) if (known := list(filter(None, x))) else None for x in table]
    return f"| **{title}** | | {cells(values)} | | |"


def chart(table, threads, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.3 * len(table) + 1), layout="constrained")
    styles = {
        "onnxruntime": ("ONNX Runtime", "#b5b5b5"),
        "openvino": ("OpenVINO", "#6f8fb0"),
        "optimised": ("mnn_torch", "#c8441c"),
    }
    for i, (side, (name, colour)) in enumerate(styles.items()):
        rows = [(y, results[side]) for y, results in enumerate(table.values()) if side in results]
        spread = [[r.ratio - r.low for _, r in rows], [r.high - r.ratio for _, r in rows]]
        places = [y + (i - 1) * 0.27 for y, _ in rows]
        axes.barh(places, [r.ratio for _, r in rows], 0.27, xerr=spread, label=name, color=colour)
    axes.axvline(1, color="black", linewidth=1, label="MNN 3.6.1")
    axes.set_yticks(range(len(table)), table)
    axes.set_xlabel(f"MNN's time over each one's, {threads} CPU threads (longer is faster)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    every = [label for labels in GROUPS.values() for label in labels]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--chart", type=Path, help="where to draw the ratios")
    args, table = parser.parse_args(), {}
    print(f"MNN's time over each one's: the median of {args.rounds} rounds, {args.threads} threads\n")
    print(
        f"| Model | MNN, ms | {' | '.join(args.sides)} | Over the faster peer | First result, s | Peak MB |"
    )
    print("| --- " * (len(args.sides) + 5) + "|")
    for title, labels in GROUPS.items():
        for label in filter(args.only.__contains__, labels):
            table[label] = measure(label, args.threads, ("mnn", *args.sides), args.rounds)
            print(row(label, table[label], args.sides), flush=True)
        if labels and set(labels) <= table.keys():
            print(means(f"{title}: mean", map(table.get, labels), args.sides))
    if FLOAT and set(FLOAT) <= table.keys():
        print(means("Both halves: mean", map(table.get, FLOAT), args.sides))
    if args.chart:
        chart(table, args.threads, args.chart)


if __name__ == "__main__":
    main()
