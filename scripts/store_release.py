"""Keep what a user of this release would store, for ``tests/test_stored.py`` to open in later ones.

python -m scripts.store_release
"""

import io
import pickle
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

import mnn_torch
from tests import oracle
from tests.cases import families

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


def names_in(model):
    """The classes and functions of ours that the model's pickle refers to."""
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}:{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(model))).load()
    return {name for name in found if name.startswith("mnn_torch")}


def main():
    folder = STORED / version("mnn-torch")
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        path = oracle.convert_torch(Network().eval(), {"x": torch.rand(1, 3, 8, 12)}, Path(scratch, "m.mnn"))
        mnn_torch.save(mnn_torch.load(path), folder / "model.mnn", weights=8)
    model = mnn_torch.load((folder / "model.mnn").read_bytes())
    torch.save(model, folder / "model.pt")
    torch.save(model.state_dict(), folder / "state.pt")
    names = set().union(*(names_in(case.model()) for cases in families().values() for case in cases))
    (folder / "names.txt").write_text("".join(f"{name}\n" for name in sorted(names)))


if __name__ == "__main__":
    main()
