"""Time whole models beside MNN and ONNX Runtime.

    python -m benchmarks.models [--threads 2] [--only NAME ...] [--chart docs/speed.png]
    python -m benchmarks.models --device cuda

The contenders' outputs must agree. Then they take turns, each in its own process, with a pause before each
turn for the last one's threads to stop spinning. It needs Linux, the extras ``bench`` and ``pretrained``, and
``MNN_TORCH_CORPUS`` naming the folder of the published models.
"""

import argparse
import contextlib
import os
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import mnn_torch
from benchmarks import contenders, gpu, pretrained
from benchmarks.cache import CACHE
from mnn_torch.checking.metrics import relative_error
from mnn_torch.runtime import MNNProcess

SMALL = (
    *("ultraface-rfb320", "mobilefacenet", "deeplabv3-tflite-2024"),
    *("yolov5lite-s-int4", "mp-blazeface-tflite", "mp-blendshape-tflite"),
)
LARGE = ("resnet-50", "resnet-50 x8", "minilm-l6", "minilm-l6 x8")
INT8 = ("mobilenetv2-int8-quantinfo",)
SIDES = ("mnn", "onnxruntime", "eager", "optimised")
_PAUSE, _TURN = 0.25, 0.3


def job_for(label, threads, sides):
    """All that a contender needs to run a model."""
    name, _, batch = label.partition(" x")
    if name in pretrained.MODELS:
        path = pretrained.converted(name)
        model, onnx_path = mnn_torch.load(path), path.with_suffix(".onnx")
        given = pretrained.MODELS[name].inputs(int(batch or 1))
        if "attention_mask" in given:
            given["attention_mask"].fill_(1)  # Masked tokens give MNN denormal numbers, which slow it down.
        inputs = [given[spec.name].to(spec.dtype) for spec in model.input_specs]
    else:
        path = Path(os.environ["MNN_TORCH_CORPUS"], "models", f"{name}.mnn")
        model, onnx_path = mnn_torch.load(path), CACHE / f"{name}.onnx"
        inputs = model.example_inputs()
        if "onnxruntime" in sides and not onnx_path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            mnn_torch.export_onnx(model, onnx_path, free_batch=False, free_sizes=False, progress=False)
    return SimpleNamespace(
        path=str(path),
        onnx_path=str(onnx_path),
        threads=threads,
        inputs={spec.name: x.numpy() for spec, x in zip(model.input_specs, inputs, strict=True)},
        layouts=[spec.layout for spec in model.input_specs],
        outputs=[spec.name for spec in model.output_specs],
    )


def measure(label, threads, sides, rounds):
    """For each side: the time of a call in each round, the time to its first result, and its peak memory."""
    job = job_for(label, threads, sides)
    with contextlib.ExitStack() as stack:
        children = {side: stack.enter_context(MNNProcess(timeout=1800)) for side in sides}
        results, outputs = {}, {}
        for side, child in children.items():
            outputs[side], start, memory = child.call(contenders.start, getattr(contenders, side), job)
            results[side] = SimpleNamespace(times=[], start=start, memory=memory)
            for actual, expected in zip(outputs[side], outputs["mnn"], strict=True):
                check(label, side, *(torch.tensor(x) for x in (actual, expected)))
        for _ in range(rounds):
            for side, child in children.items():
                time.sleep(_PAUSE)
                results[side].times.append(child.call(contenders.turn, _TURN))
    for result in results.values():
        ratios = np.divide(results["mnn"].times, result.times)
        result.low, result.ratio, result.high = np.percentile(ratios, [25, 50, 75])
    return results


def check(label, side, actual, expected):
    if label in INT8:
        agrees = torch.cosine_similarity(actual.flatten(), expected.flatten(), dim=0) > 0.99
    else:
        agrees = relative_error(actual, expected) < 2e-3  # Winograd moves MNN's own results.
    if not agrees:
        raise SystemExit(f"{side} and MNN disagree on {label}")


def row(label, results):
    others = [f"{r.ratio:.2f} ({r.low:.2f}-{r.high:.2f})" for side, r in results.items() if side != "mnn"]
    memory = " / ".join(f"{r.memory / 1e6:.0f}" for r in results.values())
    start = " / ".join(f"{r.start:.1f}" for r in results.values())
    milliseconds = statistics.median(results["mnn"].times) * 1e3
    return f"| {label} | {milliseconds:.2f} | {' | '.join(others)} | {memory} | {start} |"


def chart(table, threads, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.5 * len(table) + 1), layout="constrained")
    styles = {
        "onnxruntime": ("ONNX Runtime", "#b5b5b5"),
        "eager": ("mnn_torch, eager", "#f2a65a"),
        "optimised": ("mnn_torch, optimised", "#c8441c"),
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=SMALL + LARGE + INT8, default=SMALL + LARGE + INT8)
    parser.add_argument("--sides", nargs="+", choices=SIDES[1:], default=SIDES[1:])
    parser.add_argument("--chart", type=Path, help="where to draw the ratios")
    args = parser.parse_args()
    if args.device == "cuda":
        return gpu.report(args.rounds)

    sides, table = ("mnn", *args.sides), {}
    print(
        f"MNN's time over each one's: median and quartiles of {args.rounds} rounds, {args.threads} threads\n"
    )
    print(f"| Model | MNN, ms | {' | '.join(sides[1:])} | Peak MB | Seconds to the first result |")
    print("| --- " * (len(sides) + 3) + "|")
    for label in args.only:
        table[label] = measure(label, args.threads, sides, args.rounds)
        print(row(label, table[label]), flush=True)
    if set(SMALL) <= table.keys():
        means = [statistics.geometric_mean(table[name][side].ratio for name in SMALL) for side in sides[1:]]
        print(f"| geometric mean of the first six | | {' | '.join(f'{mean:.2f}' for mean in means)} | | |")
    if args.chart:
        chart(table, args.threads, args.chart)


if __name__ == "__main__":
    main()
