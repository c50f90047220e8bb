"""ImageProcess beside MNN, OpenCV and kornia: 1080p BGR to square float RGB, bilinear, one thread.

    python -m benchmarks.image_process [--sizes 224 640] [--rounds 15] [--no-compile]

Needs the ``bench`` extra. Contenders take turns, and a ratio is MNN's time over theirs within one round.
Times are CPU time, but other work still takes cache and memory bandwidth: use an idle machine.
"""

import argparse
import statistics
import time

import cv2
import kornia
import MNN
import numpy as np
import torch

from mnn_torch import ops, optimize

SOURCE = (1080, 1920)
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def contenders(image, size, compile):
    """By name: a function that does the job, and one that turns its result into an (H, W, 3) array."""
    setup = ops.Preprocessing.from_opencv(SOURCE, (size, size), dest_format="RGB", mean=MEAN, std=STD)
    scope = {"MNN": MNN}
    exec(setup.python(), scope)
    shape = (1, size, size, 3)
    out = MNN.Tensor(shape, MNN.Halide_Type_Float, np.zeros(shape, "f4"), MNN.Tensor_DimensionType_Tensorflow)
    batch, mean, std = torch.from_numpy(image)[None], torch.tensor(MEAN), torch.tensor(STD)
    affine = np.column_stack([np.diag(setup.normal), -np.multiply(setup.mean, setup.normal)])[:, [2, 1, 0, 3]]

    def opencv():
        return cv2.transform(cv2.resize(image, (size, size)).astype(np.float32), affine)

    def with_kornia():
        resized = kornia.geometry.resize(batch.permute(0, 3, 1, 2).float(), (size, size), align_corners=False)
        return kornia.enhance.normalize(kornia.color.bgr_to_rgb(resized), mean, std)

    def from_nchw(result):
        return result[0].permute(1, 2, 0).numpy()

    address = image.ctypes.data
    found = {
        "MNN": (
            lambda: scope["process"].convert(address, SOURCE[1], SOURCE[0], 0, out),
            lambda _: np.array(out.getNumpyData()).reshape(shape[1:]),
        )
    }
    for layout, read in (("NHWC", lambda result: result[0].numpy()), ("NCHW", from_nchw)):
        module = setup.module(output_layout=layout)
        found[f"eager {layout}"] = (lambda module=module: module(batch), read)
        if compile:
            compiled = torch.compile(module, fullgraph=True, dynamic=False)
            found[f"torch.compile {layout}"] = (lambda compiled=compiled: compiled(batch), read)
            fast = optimize(module, batch, progress=False)
            found[f"optimize {layout}"] = (lambda fast=fast: fast(batch), read)
    return found | {"OpenCV": (opencv, np.asarray), "kornia": (with_kornia, from_nchw)}


def levels_from_mnn(found):
    """Each contender's largest difference from MNN in grey levels. Ours must have none."""
    results = {name: read(run()) for name, (run, read) in found.items()}
    errors = {name: (np.abs(result - results["MNN"]) * STD).max() for name, result in results.items()}
    for name, error in errors.items():
        # The other libraries round differently and do not drift along a row as MNN does.
        if error > (8 if name in ("OpenCV", "kornia") else 0):
            raise SystemExit(f"{name} differs from MNN by {error:.2f} levels")
    return errors


def seconds(run, calls=61):
    """The median of a turn, which is long enough to refill the caches that the last contender emptied."""
    times = []
    for _ in range(calls):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[224, 640])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    image = np.random.default_rng(0).integers(0, 256, (*SOURCE, 3), np.uint8)

    print("| Size | Contender | ms | MNN's time over it | Range | Levels from MNN |")
    print("| --- | --- | --- | --- | --- | --- |")
    for size in args.sizes:
        found = contenders(image, size, not args.no_compile)
        errors = levels_from_mnn(found)
        rounds = [{name: seconds(run) for name, (run, _) in found.items()} for _ in range(args.rounds)]
        for name in found:
            ratios = [times["MNN"] / times[name] for times in rounds]
            milliseconds = statistics.median(times[name] for times in rounds) * 1e3
            print(
                f"| {size} | {name} | {milliseconds:.2f} | {statistics.median(ratios):.2f} "
                f"| {min(ratios):.2f} to {max(ratios):.2f} | {errors[name]:.1f} |"
            )


if __name__ == "__main__":
    main()
