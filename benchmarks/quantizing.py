"""Our quantised files beside those of MNN's own tools, all run in MNN on pictures that neither side saw.

    MNN_TORCH_CORPUS=FOLDER python -m benchmarks.quantizing [--quick] [--time] [--kinds KIND ...] [MODEL ...]

The error is the L2 distance from the float model's output over that output's L2 norm, for the worst output.
Each row gives it twice: on other crops of the calibration photos, and on a quarter as many of other photos.
MNN's side is the best of KL and EMA for int8, and of ``--hqq`` with four block sizes for 4 bits. Its files
are kept in ``--cache``. ``--time`` adds the seconds that ``quantize`` took, and each int8 file's time in MNN.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

import mnn_torch
from benchmarks.saving import mnn_race
from mnn_torch.format import open_model
from mnn_torch.format.interface import output_names
from mnn_torch.runtime import MNNProcess, MNNRuntimeError, jobs

MODELS = (
    *("ultraface-rfb320", "mp-blazeface-tflite", "hyperlpr-backbone320-fp16", "hyperlpr-platecls-fp16"),
    *("mobilefacenet", "zq-landmark106", "peppa-slim160", "peppa-kps-wq", "deeplabv3-tflite-2024"),
)
CROPS = defaultdict(lambda: 256, {"hyperlpr-platecls-fp16": 8192})
"""Enough that a few touchy ones do not decide the figure. A classifier errs only where it nearly wavers."""
SETTINGS = {"int8": ("KL", "EMA"), "4-bit": ("hqq", "hqq32", "hqq64", "hqq128"), "no-data": ("hqq",)}
CALIBRATION = ("astronaut", "coffee", "rocket", "immunohistochemistry", "china.jpg", "camera", "coins")
TEST = ("chelsea", "flower.jpg", "hubble_deep_field", "page")


def crops(names, count, height, width):
    """Pictures cut at random from these photos, as (N, H, W, 3) bytes."""
    random, result = np.random.default_rng(0), []
    for i in range(count):
        name = names[i % len(names)]
        photo = load_sample_image(name) if name.endswith(".jpg") else getattr(skimage.data, name)()
        size = np.array(photo.shape[1::-1])
        extent = size * random.uniform(0.4, 1)
        corner = (size - extent) * random.random(2)
        image = Image.fromarray(photo).convert("RGB")
        result.append(np.array(image.resize((width, height), Image.BILINEAR, (*corner, *(corner + extent)))))
    return np.stack(result)


class Subject:
    """A corpus model as float32, with its pictures."""

    def __init__(self, name, cache):
        corpus = Path(os.environ["MNN_TORCH_CORPUS"], "models")
        entry = next(x for x in json.loads((corpus / "manifest.json").read_text()) if x["name"] == name)
        (self.input,) = entry["inputs"]
        self.folder = Path(cache, name).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path = self.folder / "float.mnn"
        if not self.path.exists():  # The converter leaves weights that are already packed as they are.
            mnn_torch.save(mnn_torch.load(corpus / f"{name}.mnn"), self.path, weights="float32")
        self.channels_last = self.input["shape"][-1] == 3
        self.size = self.input["shape"][1:3] if self.channels_last else self.input["shape"][2:]
        low, high = self.input["range"]
        self.normal = (high - low) / 255
        self.mean = -low / self.normal
        self.pictures, others = np.split(crops(CALIBRATION, 32 + CROPS[name], *self.size), [32])
        self.tests = [others, crops(TEST, CROPS[name] // 4, *self.size)]

    def tensors(self, pictures):
        x = ((pictures - self.mean) * self.normal).astype(np.float32)
        return [item[None] for item in (x if self.channels_last else x.transpose(0, 3, 1, 2).copy())]

    def outputs(self, path, test, process):
        names = list(output_names(open_model(self.path).net))
        parts = [
            process.call(results, str(path), self.input["name"], samples, self.input["layout"], names)
            for samples in map(self.tensors, np.split(test, len(test) // 64))
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def errors(self, path, process):
        """On other crops of the calibration photos, and on other photos."""
        if not hasattr(self, "expected"):
            self.expected = [self.outputs(self.path, test, process) for test in self.tests]
        found = []
        for test, expected in zip(self.tests, self.expected, strict=True):
            actual = self.outputs(path, test, process)
            errors = [np.linalg.norm(actual[name] - y) / np.linalg.norm(y) for name, y in expected.items()]
            found.append(float(np.nan_to_num(np.max(errors), nan=np.inf)))
        return found

    def theirs(self, setting, process):
        """The errors and the path of the file from one setting of MNN's tools. Failures are infinite."""
        counts = "-".join(str(len(test)) for test in self.tests)
        path, record = self.folder / f"{setting}.mnn", self.folder / f"{setting}-{counts}.json"
        if not record.exists():
            try:
                if not path.exists():
                    with MNNProcess(timeout=1800) as tool:
                        self._make(setting, path, tool)
                errors = self.errors(path, process)
            except (MNNRuntimeError, KeyError):
                errors = [np.inf, np.inf]
            record.write_text(json.dumps(errors))
        return json.loads(record.read_text()), path

    def _make(self, setting, path, tool):
        if setting.startswith("hqq"):
            block = ["--weightQuantBlock", setting[3:]] if setting[3:] else []
            flags = "--weightQuantBits", "4", "--hqq", *block
            return tool.call(jobs.convert, str(self.path), str(path), *flags, framework="MNN")
        (self.folder / "pictures").mkdir(exist_ok=True)
        for i, picture in enumerate(self.pictures):
            Image.fromarray(picture).save(self.folder / f"pictures/{i}.png")
        config = {"format": "RGB", "mean": [self.mean] * 3, "normal": [self.normal] * 3, "batch_size": 1}
        config |= {"height": self.size[0], "width": self.size[1], "path": f"{self.folder}/pictures/"}
        (self.folder / "config.json").write_text(json.dumps(config | {"feature_quantize_method": setting}))
        return tool.call(jobs.quantize, str(self.path), str(path), str(self.folder / "config.json"))

    def ours(self, kind):
        """Our file, and the seconds that it took."""
        model, path = mnn_torch.load(self.path), self.folder / f"ours-{kind}.mnn"
        data, start = map(torch.from_numpy, self.tensors(self.pictures)), time.perf_counter()
        if kind != "no-data":
            options = {} if kind == "int8" else {"weights": 4, "activations": None}
            model = mnn_torch.quantize(model, data, progress=False, **options)
        mnn_torch.save(model, path, weights=4 if kind == "no-data" else None)
        return path, time.perf_counter() - start


def results(path, name, samples, layout, outputs):
    """In MNN's process: each output for all samples, flat."""
    module, _manager = jobs.open_module(path, [name], outputs)
    runs = [
        [jobs.to_array(y).ravel() for y in module.forward([jobs.to_variable(x, layout)])] for x in samples
    ]
    return dict(zip(outputs, map(np.concatenate, zip(*runs, strict=True)), strict=True))


def compare(subject, kind, process, timed):
    """Print a row, and return our errors over the smallest of MNN's."""
    files = [subject.theirs(setting, process) for setting in SETTINGS[kind]]
    theirs, best = np.min([errors for errors, _ in files], 0), min(files)[1]
    path, seconds = subject.ours(kind)
    ours = np.array(subject.errors(path, process))
    row = f"{subject.folder.name:26} {kind:8}"
    row += "".join(
        f" | MNN {a:.4f} ours {b:.4f} ratio {b / a:.2f}" for a, b in zip(theirs, ours, strict=True)
    )
    row += f" | size {path.stat().st_size / best.stat().st_size:.3f} of {best.stem}'s"
    if timed:
        row += f"  made in {seconds:.1f} s"
    if timed and kind == "int8":
        arrays = subject.tensors(subject.tests[0][:1])
        times = process.call(mnn_race, [str(best), str(path)], arrays, 2, 50)
        low, median, high = statistics.quantiles(np.divide(*times[::-1]), n=4)
        row += (
            f"  MNN's {1000 * np.median(times[0]):.3f} ms, ours {median:.3f} of it ({low:.3f} to {high:.3f})"
        )
    print(row, flush=True)
    return ours / theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--kinds", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--cache", default=Path(tempfile.gettempdir(), "mnn-torch-quantizing"))
    parser.add_argument("--quick", action="store_true", help="one small model")
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args()
    ratios = {kind: [] for kind in args.kinds}
    with MNNProcess() as process:
        for name in MODELS[1:2] if args.quick else args.models:
            subject = Subject(name, args.cache)
            for kind, found in ratios.items():
                found.append(compare(subject, kind, process, args.time))
    for kind, found in ratios.items():
        for test, column in zip(("other crops", "other photos"), np.transpose(found), strict=True):
            mean = statistics.geometric_mean(column)
            print(f"{kind}, {test}: geometric mean {mean:.2f}, worst {max(column):.2f}")


if __name__ == "__main__":
    from benchmarks import quantizing  # The child finds its functions by this name.

    quantizing.main()
