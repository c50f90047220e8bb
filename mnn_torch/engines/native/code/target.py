"""What the generated code may assume of a processor. Every tile size follows from these numbers."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm
import torch


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int
    """Float32 numbers in a vector register."""
    registers: int
    masks: bool = False
    """Whether a store of some lanes costs no more than one of all."""
    vnni: bool = False
    """Whether one instruction adds four products of bytes to each lane."""
    level1: int = 32 << 10
    level2: int = 512 << 10
    """Bytes of a core's own data caches."""


AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "", 8, 16)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32)


@functools.cache
def host() -> Target:
    """This processor. ``ATEN_CPU_CAPABILITY=avx2`` holds the engine to AVX2, as it does torch."""
    llvm.initialize_native_target()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    target = replace(NEON, triple=triple, cpu=llvm.get_host_cpu_name(), features=features.flatten())
    target = replace(target, level1=_cache(0) or target.level1, level2=_cache(2) or target.level2)
    if not triple.startswith("x86"):
        return target
    if not features.get("avx512bw"):
        lanes = 8 if features.get("avx") else 4
        return replace(target, lanes=lanes, registers=16, vnni=bool(features.get("avxvnni")))
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        return replace(AVX2, triple=triple, level1=target.level1, level2=target.level2)
    return replace(target, lanes=16, masks=True, vnni=bool(features.get("avx512vnni")))


def _cache(index: int) -> int | None:
    size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(size.read_text().strip().removesuffix("K")) << 10 if size.exists() else None
