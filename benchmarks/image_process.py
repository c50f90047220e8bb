"""ImageProcess beside MNN, OpenCV and torch: BGR pictures to square float RGB, bilinear.

    python -m benchmarks.image_process [--threads 2] [--rounds 15] [--no-compile] [--only rotated] [--quick]

Needs the ``bench`` extra. Contenders take turns, and a ratio is the first one's time over theirs within one
round. MNN's ImageProcess has one thread whatever ``--threads`` says, and writes into tensors that it keeps.
"""

from functools import partial

import cv2
import kornia
import MNN
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.core_ops import arguments, burst, cell, forward_and_backward, race
from mnn_torch import ops, optimize

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
NORMAL = tuple(1 / deviation for deviation in STD)
COLOURS = {"source_format": "BGR", "dest_format": "RGB", "mean": MEAN, "normal": NORMAL}
SIDE = 224


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


def rotations(count):
    """Matrices that turn the middle of a 640 x 480 picture by 10 to 40 degrees, and shrink it."""
    turns = [cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), angle, 2) for angle in np.linspace(10, 40, count)]
    return np.float32([[*(turn + [[0, 0, 208], [0, 0, 128]]), [0, 0, 1]] for turn in turns])  # noqa: RUF005


def with_mnn(images, matrices, side, wrap="clamp"):
    """A function that does the job, and one that turns its result into an (N, H, W, 3) array."""
    formats = {"sourceFormat": MNN.CV_ImageFormat_BGR, "destFormat": MNN.CV_ImageFormat_RGB}
    modes = {"filterType": MNN.CV_Filter_BILINEAL, "wrap": ["clamp", "zero"].index(wrap)}
    process = MNN.CVImageProcess(formats | modes | {"mean": (*MEAN, 0.0), "normal": (*NORMAL, 1.0)})
    shape, jobs = (1, side, side, 3), []
    for image, matrix in zip(images, matrices, strict=True):
        (transform := MNN.CVMatrix()).write(np.ravel(matrix).tolist())
        out = MNN.Tensor(
            shape, MNN.Halide_Type_Float, np.zeros(shape, "f4"), MNN.Tensor_DimensionType_Tensorflow
        )
        jobs.append((image, transform, out))

    def run():
        for image, transform, out in jobs:
            process.setMatrix(transform)
            process.convert(image.ctypes.data, image.shape[1], image.shape[0], 0, out)

    return run, lambda _: np.array([out.getNumpyData() for *_, out in jobs]).reshape(-1, *shape[1:])


def with_opencv(images, resample):
    affine = np.column_stack([np.diag(NORMAL), -np.multiply(MEAN, NORMAL)])[:, [2, 1, 0, 3]]
    return lambda: [cv2.transform(resample(*job).astype(np.float32), affine) for job in enumerate(images)]


def ours(inputs, side, compiled, **options):
    found = {}
    for layout, order in ("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 2, 3, 1)):
        module = ops.ImageProcess(side, output_layout=layout, **COLOURS, **options)
        forms = {"eager": module}
        if compiled:
            forms["torch.compile"] = torch.compile(module, fullgraph=True, dynamic=False)
            forms["optimize"] = optimize(module, inputs, progress=False)
        for name, form in forms.items():
            found[f"{name} {layout}"] = (
                partial(form, *inputs),
                lambda y, order=order: y.permute(order).numpy(),
            )
    return found


def upright(side, compiled):
    images, (mean, std) = noise(1, 1080, 1920), torch.tensor([MEAN, STD])
    matrix = ops.Preprocessing.from_opencv((1080, 1920), (side, side)).module().matrix_for((1080, 1920))
    batch = torch.from_numpy(images)

    def with_kornia():
        resized = kornia.geometry.resize(batch.permute(0, 3, 1, 2).float(), (side, side), align_corners=False)
        return kornia.enhance.normalize(kornia.color.bgr_to_rgb(resized), mean, std)

    return {
        "MNN": with_mnn(images, [matrix], side),
        **ours([batch], side, compiled, matrix=matrix),
        "OpenCV": (with_opencv(images, lambda i, image: cv2.resize(image, (side, side))), None),
        "kornia": (with_kornia, None),
    }


def rotated(each, compiled):
    images, matrices = noise(16, 480, 640), rotations(16) if each else rotations(1).repeat(16, 0)
    inputs, options = ([images, matrices], {}) if each else ([images], {"matrix": matrices[0]})

    def warp(i, image):
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, matrices[i, :2], (SIDE, SIDE), None, flags, cv2.BORDER_REPLICATE)

    return {
        "MNN": with_mnn(images, matrices, SIDE),
        **ours(list(map(torch.from_numpy, inputs)), SIDE, compiled, **options),
        "OpenCV": (with_opencv(images, warp), None),
    }


def new_sizes(matrix, wrap, compiled):
    """Twice as many sizes as ImageProcess keeps tables for, so that it meets each as a new one."""
    images = [noise(300 + 7 * i, 720 - 5 * i) for i in range(64)]
    matrices = [ops.ImageProcess(SIDE, matrix=matrix).matrix_for(image.shape[:2]) for image in images]
    return {
        "MNN": with_mnn(images, matrices, SIDE, wrap),
        **ours([list(map(torch.from_numpy, images))], SIDE, False, matrix=matrix, wrap=wrap),
        "OpenCV": (with_opencv(images, lambda i, image: cv2.resize(image, (SIDE, SIDE))), None),
    }


def training(layout, compiled):
    """Gradients for float pixels and for a matrix of each picture."""
    x = ops.convert_tensor(torch.from_numpy(noise(16, 480, 640)).float(), "NHWC", layout).contiguous()
    module = ops.ImageProcess(SIDE, layout=layout, output_layout="NCHW", mean=MEAN, normal=NORMAL)
    mean, normal = torch.tensor([MEAN, NORMAL]).view(2, 3, 1, 1)
    to_pixels = torch.tensor([[1.0, 0, 1], [0, 1, 1], [0, 0, 2 / (SIDE - 1)]]) * (SIDE - 1) / 2
    from_pixels = torch.tensor([[2 / 639, 0, -1], [0, 2 / 479, -1]])

    def with_torch(x, matrices):
        grid = F.affine_grid(from_pixels @ matrices @ to_pixels, [16, 3, SIDE, SIDE], align_corners=True)
        return (
            F.grid_sample(ops.convert_tensor(x, layout, "NCHW"), grid, "bilinear", "border", True) - mean
        ) * normal

    inputs = x, torch.from_numpy(rotations(16))
    torch.testing.assert_close(module(*inputs), with_torch(*inputs), rtol=0, atol=2 / min(STD))
    sides = {"grid_sample": with_torch, "eager": module}
    return {name: (forward_and_backward(function, *inputs), None) for name, function in sides.items()}


JOBS = {
    "1080p to 224": partial(upright, 224),
    "1080p to 640": partial(upright, 640),
    "16 rotated, one matrix": partial(rotated, False),
    "16 rotated, a matrix each": partial(rotated, True),
    "64 sizes, stretched": partial(new_sizes, "stretch", "clamp"),
    "64 sizes, letterbox": partial(new_sizes, "letterbox", "zero"),
    "16 rotated, forward and backward, NCHW": partial(training, "NCHW"),
    "16 rotated, forward and backward, NHWC": partial(training, "NHWC"),
}


def check(found):
    """Ours must be identical to MNN's. The others round differently, and do not drift along a row."""
    results = {name: read(run()) for name, (run, read) in found.items() if read}
    for name, result in results.items():
        if error := (np.abs(result - results["MNN"]) * STD).max():
            raise SystemExit(f"{name} differs from MNN by {error:.2f} levels")


def main():
    args = arguments(__doc__)
    torch.set_num_threads(args.threads)
    cv2.setNumThreads(args.threads)
    print(f"Milliseconds, and the first one's time over each with its quartiles; {args.threads} threads.\n")
    print("| Job | Contender | ms | Ratio |\n" + "| --- " * 4 + "|")
    for job, build in JOBS.items():
        if args.only in job:
            torch.compiler.reset()
            check(found := build(not args.no_compile))
            times = race({name: partial(burst, run) for name, (run, _) in found.items()}, args.rounds)
            for name in found:
                print(f"| {job} | {name} | {cell(times[name], times[next(iter(found))])} |", flush=True)


if __name__ == "__main__":
    main()
