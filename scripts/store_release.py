"""Keep what a user of this release would store, for ``tests/model/test_stored.py`` to open in later ones.

python -m scripts.store_release
"""

import ast
import copy
import importlib
import inspect
import io
import lzma
import pickle
import pkgutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

import mnn_torch
from mnn_torch import importer, ops
from tests.cases import families
from tests.support import oracle

STORED = Path(__file__).parents[1] / "tests" / "stored"


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1), nn.PReLU(4), nn.BatchNorm2d(4), nn.MaxPool2d(2)
        )
        self.memory, self.norm, self.head = nn.LSTM(4, 3), nn.LayerNorm(3), nn.Linear(3, 2)

    def forward(self, x):
        steps = self.features(x).flatten(2).permute(2, 0, 1)
        return self.head(self.norm(self.memory(steps)[0][-1]))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return self.conv(self.conv(x).tanh())


class Gained(nn.Module):
    """A fixed mean and deviation, a learned gain and a learned offset."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.gain, self.offset = nn.Parameter(torch.tensor([0.8317])), nn.Parameter(torch.tensor([0.1293]))
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))

    def forward(self, x):
        return self.conv((x - self.mean) / self.std).tanh() * self.gain + self.offset


class Mixer(nn.Module):
    """A channel shuffle and attention, which a release may fuse."""

    def __init__(self):
        super().__init__()
        self.conv, self.project = nn.Conv2d(3, 4, 1), nn.Linear(4, 4)

    def forward(self, x):
        rows = (
            self.conv(x).view(1, 2, 2, 8, 12).transpose(1, 2).reshape(1, 4, 8, 12).flatten(2).transpose(1, 2)
        )
        return (self.project(rows) @ rows.transpose(1, 2) * 0.5).softmax(-1) @ rows


def classifier():
    layers = nn.Conv2d(3, 4, 3), nn.Sigmoid(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)
    return nn.Sequential(*layers)


def example(model, inputs, expected, *, file=None, saved=None, tolerance=1e-4, **more):
    """``file`` is what the checkpoint loads into, and ``saved`` what the release saved the model as."""
    expected = [torch.as_tensor(x).detach().clone() for x in expected]
    stored = {"model": model, "state": model.state_dict(), "file": file, "saved": saved}
    return stored | {"inputs": inputs, "expected": expected, "tolerance": tolerance} | more


def converted(network, x):
    with tempfile.TemporaryDirectory() as scratch:
        return oracle.convert_torch(network.eval(), {"x": x}, Path(scratch, "m.mnn")).read_bytes()


def saved_bytes(model, **options):
    with tempfile.TemporaryDirectory() as scratch:
        mnn_torch.save(model, path := Path(scratch, "m.mnn"), **options)
        return path.read_bytes()


def tuned(model, x, file):
    """An example with other weights, and MNN's result for them."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1 + torch.rand_like(weight) / 4)
    saved = saved_bytes(model)
    return example(model, (x,), oracle.run(saved, {"x": x}).values(), file=file, saved=saved)


def users_work(x):
    """Models that were changed after loading, by name."""
    for name, network in {"drifted-copies": Twice(), "scalars": Gained(), "fusions": Mixer()}.items():
        file = converted(network, x)
        yield name, tuned(mnn_torch.load(file), x, file)

    file = converted(network := classifier(), x)
    mnn_torch.replace_head(model := mnn_torch.load(file), 3)
    yield "new-head", tuned(model, x, file) | {"head": 3}

    model, edited = mnn_torch.load(file), copy.deepcopy(network)
    edited[1] = nn.Tanh()
    (first, *_) = model.graph.find_nodes(op="call_module")
    (activation,) = first.users
    activation.op, activation.target = "call_function", torch.tanh
    model.recompile()
    yield "edited-graph", example(model, (x,), [edited(x)])

    # The source network takes the same two steps, so the stored optimiser must lead to its second result.
    front, tail = ops.Scale(3), nn.Linear(5, 2)
    nested = nn.Sequential(front, mnn_torch.load(file), tail)
    source = copy.deepcopy(nn.Sequential(front, network, tail))
    optimizers = {module: torch.optim.Adam(module.parameters(), 0.01) for module in (nested, source)}
    results = []
    for module in (nested, source, source):
        module(x).square().sum().backward()
        optimizers[module].step()
        module.zero_grad()
        results.append(module(x).detach())
    yield "nested", example(nested, (x,), results[1:2], optimizer=optimizers[nested], stepped=results[2])


def case_rows():
    """Enough rows of the case table to hold every name that any row's pickle does."""
    seen = set()
    for cases in families().values():
        for case in cases:
            model = case.model()
            if not (names := names_in(model)) <= seen:
                seen |= names
                options = {"file": case.file, "saved": case.file, "tolerance": case.tolerance}
                yield str(case), example(model, case.inputs(), case.expected(), **options)


def names_in(model):
    """The classes and functions of ours that the model's pickle refers to."""
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}:{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(model))).load()
    return {name for name in found if name.startswith("mnn_torch")}


def reachable_names():
    """All that a graph can call or hold: each operator that the importer's source names, and every layer."""
    found = [item for module in _modules(ops) for item in vars(module).values() if _is_layer(item)]
    for module in _modules(importer):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            found += _lookup(node, vars(module))
    names = {f"{x.__module__}:{x.__qualname__}" for x in found if inspect.isfunction(x) or inspect.isclass(x)}
    return {name for name in names if name.startswith(("mnn_torch.ops.", "mnn_torch.support.sizes:"))}


def _modules(package):
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def _is_layer(item):
    return inspect.isclass(item) and issubclass(item, nn.Module) and not item.__name__.startswith("_")


def _lookup(node, scope):
    """What a name or a dotted name stands for in a module, if anything."""
    if isinstance(node, ast.Name):
        return [scope[node.id]] if node.id in scope else []
    owners = _lookup(node.value, scope) if isinstance(node, ast.Attribute) else []
    return [getattr(x, node.attr) for x in owners if inspect.ismodule(x) and hasattr(x, node.attr)]


def main():
    folder = STORED / version("mnn-torch")
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    x = torch.rand(1, 3, 8, 12)
    if not (folder / "model.mnn").exists():
        (folder / "model.mnn").write_bytes(saved_bytes(mnn_torch.load(converted(Network(), x)), weights=8))
        model = mnn_torch.load((folder / "model.mnn").read_bytes())
        torch.save(model, folder / "model.pt")
        torch.save(model.state_dict(), folder / "state.pt")
    names = reachable_names()
    for stem, examples in {"work": dict(users_work(x)), "cases": dict(case_rows())}.items():
        names = names.union(*(names_in(item["model"]) for item in examples.values()))
        torch.save(examples, buffer := io.BytesIO())
        (folder / f"{stem}.pt.xz").write_bytes(lzma.compress(buffer.getvalue()))
    (folder / "names.txt").write_text("".join(f"{name}\n" for name in sorted(names)))


if __name__ == "__main__":
    main()
