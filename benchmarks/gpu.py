"""ResNet-50 on a GPU: imported from ``.mnn``, beside the same network written directly in torch.

``make gpu`` runs it. It needs no MNN: the file is written by ``mnn_torch.save``.
"""

import copy
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import mnn_torch
from benchmarks import networks
from mnn_torch.checking.metrics import relative_error


def folded(network):
    """The network with its batch norms folded into its convolutions, as they are in a ``.mnn`` file."""
    for pair in network.eval().modules():
        if isinstance(pair, nn.Sequential) and isinstance(pair[-1], nn.BatchNorm2d):
            pair[0], pair[1] = nn.utils.fuse_conv_bn_eval(*pair), nn.Identity()
    return network


def seconds_per_call(step, device, seconds=0.3):
    synchronize = getattr(torch, device.type).synchronize
    step()
    synchronize()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() < began + seconds:
        step()
        synchronize()
        calls += 1
    return (time.perf_counter() - began) / calls


def inference(peer, model, x):
    with warnings.catch_warnings(action="ignore"):  # Its cell stays empty where there is no engine.
        fast = mnn_torch.optimize(model, x, progress=False)
    sides = [peer, model, fast] if fast.is_prepared(x) else [peer, model]
    steps = [torch.no_grad()(lambda side=side: side(x)) for side in sides]
    if max(relative_error(step(), steps[0]()) for step in steps) > 2e-2:
        raise SystemExit(f"the results disagree in {x.dtype} at batch {len(x)}")
    return steps


def training(peer, model, x):
    return [lambda side=side: side(x).float().square().mean().backward() for side in (peer, model)]


JOBS = (inference, 1), (inference, 128), (training, 32)


def report(rounds, device="cuda", build=networks.resnet50, shape=(3, 224, 224), jobs=JOBS):
    """Print images a second, and in brackets as a multiple of torch's. TF32 is as torch leaves it."""
    torch.manual_seed(0)
    device, direct = torch.device(device), folded(build())
    with tempfile.TemporaryDirectory() as folder:
        mnn_torch.save(direct, path := Path(folder, "model.mnn"), (torch.rand(1, *shape),))
        imported = mnn_torch.load(path)
    print("| Job | Type | Batch | torch, images/s | eager | optimised |\n" + "| --- " * 6 + "|")
    for dtype in torch.float32, torch.float16:
        peer, model = (copy.deepcopy(side).to(device, dtype) for side in (direct, imported))
        for job, batch in jobs:
            steps = job(peer, model, torch.rand(batch, *shape).to(device, dtype))
            turns = [[seconds_per_call(step, device) for step in steps] for _ in range(rounds)]
            first, *rates = (batch / statistics.median(times) for times in zip(*turns, strict=True))
            cells = [job.__name__, str(dtype).removeprefix("torch."), str(batch), f"{first:,.0f}"]
            cells += [f"{rate:,.0f} ({rate / first:.2f})" for rate in rates] + [""] * (2 - len(rates))
            print(f"| {' | '.join(cells)} |", flush=True)
