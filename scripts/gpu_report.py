"""Run the device tests and the GPU benchmark, and print their tables for ``docs/devices.md``.

    python -m scripts.gpu_report [--device cuda|mps|emulated]

It needs neither MNN nor the corpus. "emulated" tries the command itself without a GPU, on a small network.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import gpu, networks

ROOT = Path(__file__).parent.parent
OUTCOMES = {None: "passed", "failure": "failed", "error": "failed", "skipped": "skipped"}


def run_tests(device):
    """Pytest's exit status, and the count of each outcome by test file."""
    counts = defaultdict(Counter)
    environment = os.environ | {"MNN_TORCH_DEVICE": "" if device == "emulated" else device}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        options = "-q", "--tb=line", "--disable-warnings", f"--junitxml={results}"
        command = [sys.executable, "-m", "pytest", "tests/devices", *options]
        status = subprocess.run(command, cwd=ROOT, env=environment).returncode
        for test in ElementTree.parse(results).iter("testcase") if results.exists() else ():
            tag = next((child.tag for child in test if child.tag in OUTCOMES), None)
            counts[(test.get("classname") or test.get("name")).rpartition(".")[2]][OUTCOMES[tag]] += 1
    return status, counts


def run_benchmark(device):
    if device != "emulated":
        return gpu.report(5, device)
    from tests.devices.backends import second_device

    with second_device("cuda") as emulated:
        jobs = (gpu.inference, 1), (gpu.training, 2)
        return gpu.report(1, emulated, lambda: networks.thin_resnet(2), (8, 16, 16), jobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cuda", "mps", "emulated"))
    present = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
    device = parser.parse_args().device or present
    if device != "emulated" and (device not in ("cuda", "mps") or device != present):
        parser.error("this build of torch, on this machine, has no such GPU; --device emulated needs none")
    os.environ.pop("MNN_TORCH_DEVICE", None)

    status, counts = run_tests(device)
    name = torch.cuda.get_device_name() if device == "cuda" else f"{device} on {platform.machine()}"
    print(f"\n{name}, torch {torch.__version__}, {platform.system()}.\n")
    print("| Tests | Passed | Failed | Skipped |\n| --- | ---: | ---: | ---: |")
    for file, count in counts.items():
        print(f"| `{file}` | {count['passed']} | {count['failed']} | {count['skipped']} |")
    print()
    run_benchmark(device)
    return status


if __name__ == "__main__":
    sys.exit(main())
