"""Try what people do with a torch module on mnn_torch, onnx2torch and pymnn, and print a table.

    python -m benchmarks.habits [--why]

One small detector head goes to ONNX for onnx2torch, and on through MNN's converter for the other two. Each
result is checked against the torch network. It needs MNN, the extra ``onnx``, onnx2torch and ``os.fork``.
"""

import argparse
import copy
import io
import multiprocessing
import os
import pickle
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch.runtime import MNNProcess, jobs

ONE, OTHER = (1, 3, 16, 24), (3, 3, 20, 12)
FREE = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)


class Network(nn.Module):
    def __init__(self, for_one=False):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 12, 1)
        self.gain, self.for_one = nn.Parameter(torch.rand(4) + 1), for_one

    def forward(self, x):
        y = self.head(F.interpolate(self.stem(x).relu(), scale_factor=2.0)).permute(0, 2, 3, 1)
        return (y.reshape(1 if self.for_one else x.shape[0], -1, 4) * self.gain).softmax(-1)


class Pymnn(nn.Module):
    """MNN's own module, with tensors passed through NumPy."""

    def __init__(self, path):
        import MNN

        super().__init__()
        self.module = MNN.nn.load_module_from_file(str(path), ["x"], ["y"])

    def forward(self, x):
        (y,) = self.module.forward([jobs.to_variable(x.detach().contiguous().numpy(), "NCHW")])
        return torch.from_numpy(jobs.to_array(y))


def with_onnx2torch(stem):
    import onnx2torch

    return onnx2torch.convert(stem.with_suffix(".onnx")).eval()


LIBRARIES = {
    "mnn_torch": lambda stem: mnn_torch.load(stem.with_suffix(".mnn")),
    "onnx2torch": with_onnx2torch,
    "pymnn": lambda stem: Pymnn(stem.with_suffix(".mnn")),
}


class WrongResultError(Exception):
    pass


def same(actual, expected, tolerance=1e-3):
    if actual.shape != expected.shape:
        raise WrongResultError(f"shape {list(actual.shape)} for {list(expected.shape)}")
    if not (error := (actual - expected).abs().max() / expected.abs().max()) <= tolerance:
        raise WrongResultError(f"error {error:.2g}")


def agrees(function, *shapes, network=None):
    for x in map(torch.randn, shapes or [ONE]):
        same(function(x), (network or Network())(x))


def first_convolution(model):
    return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)][:1]


def torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    agrees(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False))


def parameters(model):
    counts = [sum(map(torch.numel, module.parameters())) for module in (model, Network())]
    return None if counts[0] == counts[1] else f"{counts[0]} of {counts[1]}"


def hook(model):
    ((_, layer),), seen, x = first_convolution(model), [], torch.randn(ONE)
    layer.register_forward_hook(lambda *arguments: seen.append(arguments[2].relu()))
    model(x)
    same(seen[0], Network().stem(x).relu())


def replace(model):
    ((name, _),), network = first_convolution(model), Network()
    network.stem = nn.Conv2d(3, 8, 5, 2, 2)
    model.set_submodule(name, network.stem)
    agrees(model, network=network)


def train_nested(model):
    x, before = torch.randn(ONE), nn.Conv2d(3, 3, 1)
    with torch.inference_mode():
        model(x)
    losses = [nn.Sequential(before, inner).train()(x).square().sum() for inner in (model, Network())]
    same(*(torch.autograd.grad(loss, before.weight)[0] for loss in losses))


def transforms(model):
    x = torch.randn(2, *ONE)
    same(*(torch.vmap(torch.func.grad(lambda x, f=f: f(x).square().sum()))(x) for f in (model, Network())))


def threads(model):
    inputs, network = [torch.randn(1, 3, 64 + 2 * (i % 5), 96) for i in range(200)], Network()
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(model, inputs), strict=True):
            same(y, network(x))


def dtypes(model):
    x = torch.randn(ONE)
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        y = model.to(dtype)(x.to(dtype))
        same(y, Network()(x), 0.03)
        if y.dtype != dtype:
            raise TypeError(f"{y.dtype} for {dtype}")


def meta(model):
    shape = model.to("meta")(torch.empty(ONE, device="meta")).shape
    same(torch.ones(shape), torch.ones_like(Network()(torch.empty(ONE))))


def to_onnx(model):
    program = torch.onnx.export(model.eval(), (torch.randn(2, *ONE[1:]),), dynamic_shapes=FREE, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    agrees(lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), OTHER)


FOR_ONE = "A batch of 3, from a file exported for 1"
HABITS = {
    "One sample": agrees,
    "Other sizes, from a file with free sizes": lambda model: agrees(model, ONE, OTHER),
    FOR_ONE: lambda model: agrees(model, (3, *ONE[1:])),
    "Every learned number is in `parameters()`": parameters,
    "`deepcopy`": lambda model: agrees(copy.deepcopy(model)),
    "`pickle`": lambda model: agrees(pickle.loads(pickle.dumps(model))),
    "`torch.save` of the module": torch_save,
    "A forward hook on a layer": hook,
    "Replacing a layer": replace,
    "Autograd in a larger model, after `inference_mode`": train_nested,
    "`torch.func.vmap` of `grad`": transforms,
    "Four threads, with mixed sizes": threads,
    "float64, float16 and bfloat16": dtypes,
    "The `meta` device": meta,
    "`torch.compile(fullgraph=True)`, at two sizes": lambda model: agrees(
        torch.compile(model, fullgraph=True, backend="aot_eager"), ONE, OTHER
    ),
    "`torch.export`": lambda model: agrees(torch.export.export(model, (torch.randn(ONE),)).module()),
    "`torch.export` with free sizes": lambda model: agrees(
        torch.export.export(model, (torch.randn(2, *ONE[1:]),), dynamic_shapes=FREE).module(), OTHER
    ),
    "`torch.onnx.export` with free sizes": to_onnx,
}


def write_files(folder):
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    for name, free in (("free", axes), ("one", None)):
        source, names = folder / f"{name}.onnx", {"input_names": ["x"], "output_names": ["y"]}
        network, x = Network(for_one=not free).eval(), torch.randn(ONE)
        torch.onnx.export(network, (x,), source, dynamo=False, opset_version=13, dynamic_axes=free, **names)
        with MNNProcess() as process:
            process.call(jobs.convert, str(source), str(source.with_suffix(".mnn")))


def attempt(library, habit, folder):
    """A cell of the table and its reason, from a process of its own, because MNN may crash."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        torch.set_num_threads(1)  # Makes torch's pool again, which threads would otherwise race to do.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            model = LIBRARIES[library](folder / ("one" if habit == FOR_ONE else "free"))
            sender.send((HABITS[habit](model) or "yes", ""))
        except Exception as error:
            cell = "wrong result" if isinstance(error, WrongResultError) else "no"
            sender.send((cell, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))

    process = context.Process(target=child)
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else ("crashes", f"exit code {process.exitcode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--why", action="store_true", help="also list the error behind each failure")
    why, reasons = parser.parse_args().why, []
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    import onnx2torch  # noqa: F401  A missing peer is an error, not a column of failures.

    print(", ".join(f"{name} {version(name)}" for name in ("torch", "onnx2torch", "MNN")))
    print(f"\n| Habit | {' | '.join(LIBRARIES)} |\n|{' --- |' * (len(LIBRARIES) + 1)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for habit in HABITS:
            results = {library: attempt(library, habit, Path(folder)) for library in LIBRARIES}
            print(f"| {habit} | {' | '.join(cell for cell, _ in results.values())} |", flush=True)
            reasons += [f"{library}, {habit}: {reason}" for library, (_, reason) in results.items() if reason]
    if why:
        print("", *reasons, sep="\n")


if __name__ == "__main__":
    main()
