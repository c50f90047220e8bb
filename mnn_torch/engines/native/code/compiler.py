"""From the text of functions to machine code."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm
import torch

from ....support.internals import extension_path
from .flow import MOST_THREADS
from .target import Target

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "sched_yield")


@functools.cache
def has_openmp() -> bool:
    """Whether generated code can borrow torch's threads. A pool of our own would compete with them."""
    try:
        library = ctypes.CDLL(extension_path())
        addresses = {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in _OPENMP}
    except (OSError, AttributeError):
        return False
    for name, address in addresses.items():
        llvm.add_symbol(name, address)
    return True


def usable_threads() -> int:
    return min(torch.get_num_threads(), MOST_THREADS) if has_openmp() else 1


class Compiled:
    """Functions in memory, for as long as this object lives. Those marked ``#0`` get the widest vectors."""

    def __init__(self, texts: Iterable[str], target: Target) -> None:
        self._context = llvm.create_context()  # It holds every constant, so the global one would only grow.
        module, machine = _prepare(texts, target, self._context)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def function(self, name: str, arguments: int) -> Any:
        """A function of 64-bit integers or addresses that returns an int. It runs without Python's lock."""
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arguments)
        return signature(self._engine.get_function_address(name))

    def __del__(self) -> None:
        if engine := vars(self).get("_engine"):
            engine.close()  # Before its context goes.


def assembly(texts: Iterable[str], target: Target) -> str:
    """The code for any processor, as text."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, machine = _prepare(texts, target, llvm.get_global_context())
    return machine.emit_assembly(module)


def _prepare(texts: Iterable[str], target: Target, context: Any) -> tuple[Any, Any]:
    llvm.initialize_native_asmprinter()
    width = 32 * target.lanes
    wide = f'attributes #0 = {{ noinline nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" }}'  # noqa: E501
    module = llvm.parse_assembly("\n".join([f'target triple = "{target.triple}"', *texts, wide]), context)
    module.verify()
    family = llvm.Target.from_triple(target.triple)
    machine = family.create_target_machine(target.cpu, target.features, opt=2, jit=True)
    # Kernels are vectorised and unrolled already, and LLVM's whole pipeline would take ten times as long.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module, machine
