"""The runtimes that ``benchmarks.models`` times. Each lives in a child process of its own."""

import os
import statistics
import time
from pathlib import Path

import numpy as np

_run = None


def mnn(job):
    """MNN as it comes, Winograd on. Its inputs are converted beforehand; its outputs are only unpacked."""
    import MNN

    from mnn_torch.runtime.jobs import to_array, to_variable

    yield
    manager = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": job.threads},))
    module = MNN.nn.load_module_from_file(
        job.path, list(job.inputs), job.outputs, runtime_manager=manager, shape_mutable=job.mutable
    )
    variables = [to_variable(x, layout) for x, layout in zip(job.inputs.values(), job.layouts, strict=True)]
    for variable in variables:
        variable.fix_as_const()

    def run():
        results = module.forward(variables)
        results = [
            MNN.expr.convert(x, MNN.expr.NCHW) if x.data_format == MNN.expr.NC4HW4 else x for x in results
        ]
        for x in results:
            x.fix_as_const()
        return results

    yield run, to_array


def onnxruntime(job):
    import onnxruntime

    yield
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, 3
    session = onnxruntime.InferenceSession(job.onnx_path, options, providers=["CPUExecutionProvider"])
    wide = {port.name for port in session.get_inputs() if port.type == "tensor(int64)"}
    inputs = {name: x.astype(np.int64) if name in wide else x for name, x in job.inputs.items()}
    yield lambda: session.run(job.outputs, inputs), np.asarray


def openvino(job):
    """In float32: by default it would use bfloat16 where the processor has that."""
    import openvino

    yield
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": job.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(job.onnx_path, "CPU", settings)
    request = model.create_infer_request()
    inputs = {name: x.astype(model.input(name).element_type.to_dtype()) for name, x in job.inputs.items()}
    outputs = [model.output(name) for name in job.outputs]

    def run():
        results = request.infer(inputs, share_inputs=True, share_outputs=True)
        return [results[output] for output in outputs]

    yield run, np.array


def eager(job, optimised=False):
    import torch

    from mnn_torch import load, optimize

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    yield
    model, inputs = load(job.path), tuple(map(torch.from_numpy, job.inputs.values()))
    if optimised:
        model = optimize(model, inputs, progress=False)
        assert model.is_prepared(*inputs)

    def run():
        outputs = model(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    yield run, np.asarray


def optimised(job):
    return eager(job, optimised=True)


def avx2(job):
    """The same, with the engine and torch held to AVX2."""
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    return optimised(job)


def start(contender, job):
    """Run twice. Returns the outputs, the seconds, and the peak memory past the imports and in all."""
    global _run
    steps = contender(job)
    next(steps)
    resident, began = memory("VmRSS"), time.perf_counter()
    _run, to_array = next(steps)
    _run()
    seconds, outputs = time.perf_counter() - began, _run()
    return [to_array(x) for x in outputs], seconds, memory("VmHWM") - resident, memory("VmHWM")


def turn(seconds):
    """The median time of a call, over about this many seconds."""
    _run()
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 2:
        began = time.perf_counter()
        _run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def memory(field):
    """A line of this process's status, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
