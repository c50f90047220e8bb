"""ResNet-50 on a GPU: imported from ``.mnn``, beside the same network written directly in torch."""

import copy
import statistics
import time

import torch
from torch import nn

import mnn_torch
from benchmarks import networks
from mnn_torch.checking.metrics import relative_error


def written_in_torch():
    """The network with the converted file's weights, its batch norms folded as the converter folds them."""
    torch.manual_seed(0)
    network = networks.resnet50().eval()
    for pair in network.modules():
        if isinstance(pair, nn.Sequential) and isinstance(pair[-1], nn.BatchNorm2d):
            pair[0], pair[1] = nn.utils.fuse_conv_bn_eval(*pair), nn.Identity()
    return network


def seconds_per_call(model, x, seconds=0.5):
    synchronize = getattr(torch, x.device.type).synchronize
    model(x)
    synchronize()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() < began + seconds:
        model(x)
        synchronize()
        calls += 1
    return (time.perf_counter() - began) / calls


@torch.no_grad()
def report(rounds, device="cuda", batches=(1, 256)):
    if not getattr(torch, device).is_available():
        raise SystemExit(f"there is no {device} device")
    path, direct = networks.converted("resnet50", networks.resnet50, (1, 3, 224, 224)), written_in_torch()
    print("| Type | Batch | torch, images/s | eager | optimised |\n" + "| --- " * 5 + "|")
    for dtype in torch.float32, torch.float16:
        peer, model = (
            copy.deepcopy(direct).to(device, dtype),
            mnn_torch.load(path, device=device, dtype=dtype),
        )
        for batch in batches:
            x = torch.rand(batch, 3, 224, 224, device=device, dtype=dtype)
            sides = peer, model, mnn_torch.optimize(model, x, progress=False)
            if max(relative_error(side(x), peer(x)) for side in sides) > 2e-2:
                raise SystemExit(f"the results disagree in {dtype} at batch {batch}")
            turns = [[seconds_per_call(side, x) for side in sides] for _ in range(rounds)]
            rates = [batch / statistics.median(times) for times in zip(*turns, strict=True)]
            cells = " | ".join(f"{rate:,.0f} ({rate / rates[0]:.2f})" for rate in rates[1:])
            print(
                f"| {str(dtype).removeprefix('torch.')} | {batch} | {rates[0]:,.0f} | {cells} |", flush=True
            )
