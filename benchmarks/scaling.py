"""How the eager time and memory of a model grow with ten times the batch, or ten times the pixels.

    python -m benchmarks.scaling [--threads 2] [--rounds 5]

Each size runs in a process of its own. Memory is the growth of its peak after the imports.
"""

import argparse
import contextlib
import statistics
from types import SimpleNamespace

import numpy as np

from benchmarks import contenders, networks
from mnn_torch import data
from mnn_torch.runtime import MNNProcess


def measure(path, side, threads, rounds):
    """The seconds and bytes for one image of this side, for ten, and for one of ten times the area."""
    larger = round(side * 10**0.5)
    with contextlib.ExitStack() as stack:
        children, peaks = [], []
        for shape in (1, 3, side, side), (10, 3, side, side), (1, 3, larger, larger):
            inputs = {"x": np.random.default_rng(0).random(shape, np.float32)}
            job = SimpleNamespace(path=str(path), threads=threads, inputs=inputs)
            children.append(stack.enter_context(MNNProcess()))
            peaks.append(children[-1].call(contenders.start, contenders.eager, job)[2])
        turns = [[child.call(contenders.turn, 0.5) for child in children] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)], peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    resnet = networks.converted("resnet50", networks.resnet50, (1, 3, 224, 224))
    print("| Model | ms | MB | Ten times the batch: time, memory | Ten times the pixels: time, memory |")
    print("| --- " * 5 + "|")
    for name, path, side in ("ResNet-50", resnet, 224), ("The demo's upscaler", data.UPSCALER, 128):
        times, peaks = measure(path, side, args.threads, args.rounds)
        cells = [f"{name}, {side} x {side}", f"{times[0] * 1e3:.1f}", f"{peaks[0] / 1e6:.0f}"]
        cells += [f"{times[i] / times[0]:.1f}, {peaks[i] / peaks[0]:.1f}" for i in (1, 2)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
