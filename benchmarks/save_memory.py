"""The memory that saving a large 4-bit model takes, beside what the loaded model already holds.

python -m benchmarks.save_memory [--layers 53]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from mnn_torch.format import write
from mnn_torch.format.builder import NetBuilder
from mnn_torch.format.schema import Convolution2D, Convolution2DCommon, DataFormat, OpType
from mnn_torch.format.weights import encode_conv

WIDTH = 2048
JOBS = ("untouched", "one layer changed", "weights=8", "summary")


def build(path, layers):
    generator, b = np.random.default_rng(0), NetBuilder()
    common = Convolution2DCommon(input_count=WIDTH, output_count=WIDTH)
    weight = generator.standard_normal(WIDTH**2, np.float32) / WIDTH**0.5
    layer = encode_conv(Convolution2D(common=common, bias=np.zeros(WIDTH, np.float32)), weight, 4, block=128)
    x = b.input("x", [1, WIDTH, 1, 1], DataFormat.NC4HW4)
    for _ in range(layers):
        # Scales of its own, or the layers would be imported as one.
        scales = layer.quan_parameter.alpha * np.float32(generator.uniform(0.9, 1.1))
        x = b.add(
            OpType.Convolution, replace(layer, quan_parameter=replace(layer.quan_parameter, alpha=scales)), x
        )
    path.write_bytes(write(b.net([x])))


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(job, path):
    import mnn_torch

    save, summary = mnn_torch.save, mnn_torch.summary
    model = None if job == "summary" else mnn_torch.load(path)
    if job == "one layer changed":
        next(model.parameters()).data[0] += 1e-3
    before = megabytes("VmRSS")
    if job == "summary":
        summary(path)
    else:
        save(model, path.with_name("saved.mnn"), weights=8 if job == "weights=8" else None)
    print(f"| {job} | {before:,.0f} | {megabytes('VmHWM'):,.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=53)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure[0], Path(args.measure[1]))
    with tempfile.TemporaryDirectory() as folder:
        build(path := Path(folder, "model.mnn"), args.layers)
        print(
            f"A file of {path.stat().st_size / 1e6:,.0f} MB\n\n| Job | MB before | MB at the peak |",
            flush=True,
        )
        for job in JOBS:
            subprocess.run([sys.executable, "-m", __spec__.name, "--measure", job, str(path)], check=True)


if __name__ == "__main__":
    main()
