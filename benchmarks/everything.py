"""Time every public function, and each command from a cold start, on a small and a large network.

    python -m benchmarks.everything [--threads 2] [--only NAME] [--small]

Beside each pair of times stands their ratio, to hold against the ratios of the weights, the layers and the
work: a job that outgrows all three has a fault. It needs the extras ``mnn``, ``onnx`` and ``llm``.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import mnn_torch
from benchmarks import networks
from benchmarks.gpu import folded, training
from tests.llm import folders as language_models

NETWORKS = {
    "small": (partial(networks.resnet, (1, 1, 1, 1), 8), (1, 3, 64, 64)),
    "large": (partial(networks.resnet, (3, 4, 6, 3), 32), (1, 3, 160, 160)),
}
SAMPLES, TRAINING_BATCH, REPEAT_FOR = 8, 4, 0.5
COMMANDS = (
    "--version",
    "inspect model.mnn",
    "run model.mnn x.npy",
    "compare model.mnn x.npy",
    "weights model.mnn out.safetensors",
    "pack model.mnn weights.safetensors out.mnn",
    "export model.mnn out.onnx",
    "quantize model.mnn samples out.mnn",
    "source model.mnn source",
)
IMPORTED_STEP, TORCH_STEP = "forward and backward", "the same, written in torch"


def seconds(job):
    """The median time of a call. A slow job runs once."""
    times = []
    while sum(times) < REPEAT_FOR:
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def command(line, folder):
    arguments = [sys.executable, "-m", "mnn_torch", *line.split()]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"mnn-torch {line} ended with status {done.returncode}: {done.stderr}")


def jobs_for(build, shape, folder):
    """The network's summary, and what to time by name. The files that the jobs read are put in ``folder``."""
    torch.manual_seed(0)
    network, samples = folded(build()), list(torch.randn(SAMPLES, *shape))
    x, path, out = samples[0], folder / "model.mnn", folder / "out.mnn"
    mnn_torch.save(network, path, (x,))
    model = mnn_torch.load(path)

    save_file(model.state_dict(), folder / "weights.safetensors")
    np.save(folder / "x.npy", x.numpy())
    (folder / "samples").mkdir()
    for index, sample in enumerate(samples):
        np.save(folder / f"samples/{index}.npy", sample.numpy())

    torch_step, imported_step = training(network, model, torch.cat(samples[:TRAINING_BATCH]))
    functions = {
        "load": lambda: mnn_torch.load(path),
        "summary": lambda: mnn_torch.summary(path),
        "save, imported": lambda: mnn_torch.save(model, out),
        "save, imported, at 4 bits": lambda: mnn_torch.save(model, out, weights=4),
        "save, torch module": lambda: mnn_torch.save(network, out, (x,)),
        "load and replace_head": lambda: mnn_torch.replace_head(mnn_torch.load(path), 10),
        "compare": lambda: mnn_torch.compare(model, x),
        "export_onnx": lambda: mnn_torch.export_onnx(model, folder / "out.onnx", progress=False),
        "optimize": lambda: mnn_torch.optimize(model, x, progress=False),
        "quantize": lambda: mnn_torch.quantize(model, samples, progress=False),
        "to_source": lambda: mnn_torch.to_source(model, folder / "source"),
        IMPORTED_STEP: imported_step,
        TORCH_STEP: torch_step,
    }
    commands = {f"mnn-torch {line.split()[0]}": partial(command, line, folder) for line in COMMANDS}
    return mnn_torch.summary(model), functions, commands


def jobs_without_a_network(folder):
    """``benchmarks.llm`` times a real language model. This one has random weights, and shows the start."""
    language_models.build(Path(folder, "llm"))
    return {
        "mnn-torch chat": partial(command, "chat llm --prompt hello --max-new-tokens 4", folder),
        "mnn-torch demo": partial(command, "demo", folder),
        "Python, importing torch": partial(subprocess.check_call, [sys.executable, "-c", "import torch"]),
    }


def row(name, values, style=".3g"):
    cells = [format(value, style) for value in values]
    cells += [f"{values[1] / values[0]:,.1f}"] if len(values) > 1 else []
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def report(sizes, only, folder):
    prepared = [jobs_for(*NETWORKS[size], Path(tempfile.mkdtemp(dir=folder))) for size in sizes]
    summaries, functions, commands = zip(*prepared, strict=True)
    columns = ["", *sizes, *["large over small"] * (len(sizes) - 1)]
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    row("Weights", [x.parameters for x in summaries], ",")
    row("Layers", [len(x.layers) for x in summaries], ",")
    row("MFLOPs", [x.flops / 1e6 for x in summaries], ",.0f")

    times = {}
    for group in functions, commands:
        for name in (name for name in group[0] if only in name):
            if group is functions:
                group[0][name]()  # Pays for the imports, which the commands' rows show.
            times[name] = [seconds(jobs[name]) for jobs in group]
            row(f"{name}, s", times[name])
    for name, job in jobs_without_a_network(folder).items():
        if only in name:
            print(f"| {name}, s | {seconds(job):.3g} |" + " |" * (len(columns) - 2))
    if IMPORTED_STEP in times and TORCH_STEP in times:
        ratios = (f"{a / b:.2f}" for a, b in zip(times[IMPORTED_STEP], times[TORCH_STEP], strict=True))
        print(f"\nA training step takes {' and '.join(ratios)} times as long as in torch.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    parser.add_argument("--small", action="store_true", help="leave out the large network")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("error", RuntimeWarning)  # Or an optimize that gave up would look quick.
    with tempfile.TemporaryDirectory() as folder:
        report(["small"] if args.small else list(NETWORKS), args.only, folder)


if __name__ == "__main__":
    main()
