"""Time loading a 100 MB ResNet-50 and running it once, beside MNN, and how loading grows with the op count.

    python -m benchmarks.load [--threads 2] [--rounds 5] [--cpu-time]

Every measurement is the first load in a new process, with the imports done and the file in the page cache.
Memory is the growth of the peak resident size. It needs Linux, MNN and onnx.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

from benchmarks.contenders import memory

IMAGE, THIN = (1, 3, 224, 224), (1, 8, 8, 8)


def ours(threads):
    import torch

    from mnn_torch import load

    torch.set_num_threads(threads)

    def start(path):
        model = load(path)
        return lambda x: torch.no_grad()(model)(torch.from_numpy(x))

    return start


def mnn(threads):
    import MNN

    def start(path):
        manager = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": threads},))
        module = MNN.nn.load_module_from_file(path, [], [], runtime_manager=manager)
        return lambda x: module.forward([MNN.expr.const(x, list(x.shape), MNN.expr.NCHW)])[0].read()

    return start


def measure(side, path, shape, threads, cpu_time):
    """In the child: print the seconds to load, the seconds to the first result, and the memory taken."""
    start = {"ours": ours, "mnn": mnn}[side](threads)
    x = np.random.default_rng(0).random(shape, np.float32)
    clock = time.process_time if cpu_time else time.perf_counter
    resident, began = memory("VmRSS"), clock()
    run = start(path)
    loaded = clock()
    run(x)
    figures = [loaded - began, clock() - began, memory("VmHWM") - resident]
    print("\nfigures", json.dumps(figures), flush=True)


def medians(jobs, rounds):
    """The median figures of each job. The jobs take turns, so that they share any noise."""

    def once(job):
        command = [sys.executable, "-m", "benchmarks.load", "--child", json.dumps(job)]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return next(json.loads(line.removeprefix("figures")) for line in lines if line.startswith("figures"))

    turns = [[once(job) for job in jobs] for _ in range(rounds)]
    return [[statistics.median(x) for x in zip(*runs, strict=True)] for runs in zip(*turns, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure(*json.loads(args.child))

    from benchmarks import networks
    from mnn_torch.format import read

    settings = args.threads, args.cpu_time
    path = networks.converted("resnet50", networks.resnet50, IMAGE)
    size = path.stat().st_size
    results = medians([(side, str(path), IMAGE, *settings) for side in ("ours", "mnn")], args.rounds)
    print(f"ResNet-50, {size / 1e6:.0f} MB, {args.threads} threads, median of {args.rounds}")
    for name, (load, total, peak) in zip(("mnn_torch", "MNN"), results, strict=True):
        print(
            f"  {name:9}  load {load:.2f} s  load and run {total:.2f} s  memory {peak / size:.2f} x the file"
        )
    print(f"  time over MNN's: {results[0][1] / results[1][1]:.2f} (at most 1; memory under 3)")

    paths = [networks.converted(f"thin{n}", partial(networks.thin_resnet, n), THIN) for n in (60, 600)]
    counts = [len(read(path.read_bytes()).oplists) for path in paths]
    times = [x[0] for x in medians([("ours", str(path), THIN, *settings) for path in paths], args.rounds)]
    for count, seconds in zip(counts, times, strict=True):
        print(f"{count:6,} ops load in {seconds:.2f} s")
    print(f"  {counts[1] / counts[0]:.1f} x the ops: {times[1] / times[0]:.1f} x the time (at most 12)")


if __name__ == "__main__":
    main()
