"""Print the tables of docs/accuracy.md. Run it as ``python -m scripts.accuracy_table``.

It needs the ``dev`` extra, and MNN_TORCH_CORPUS for the published models and the converted cases.
"""

import itertools
import warnings
from collections import defaultdict

import numpy as np
import torch

import mnn_torch
from mnn_torch import ops
from tests.cases import families
from tests.importer.test_corpus import READS_STALE_MEMORY, run
from tests.ops.image import samples
from tests.ops.image.test_parity import KINDS, trials
from tests.support import corpus
from tests.support.checks import as_array, as_tuple

CORE_OPS = "Scale Resize Interp DepthToSpace SpaceToDepth SpaceToBatchND BatchToSpaceND ConvertTensor"


def error(actual, expected):
    """The largest difference in any output, as a share of that output's largest finite magnitude."""
    worst = 0.0
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        finite = np.isfinite(wanted)
        got, wanted = as_array(got)[finite].astype(float), np.asarray(wanted)[finite].astype(float)
        worst = max(worst, np.abs(got - wanted).max(initial=0) / (np.abs(wanted).max(initial=0) or 1))
    return worst


def print_errors(errors):
    for label, found in errors.items():
        worst = max(found, key=found.get)
        median = np.median([*found.values()])
        print(f"{label}: {len(found)}, median {median:.1e}, worst {found[worst]:.1e} at {worst}")


def published_models():
    errors = defaultdict(dict)
    for name, entry in corpus.MANIFEST.items():
        if entry["group"] == "no-oracle":
            continue
        actual, expected = (
            run(mnn_torch.load(corpus.path(name)), corpus.inputs(name)),
            corpus.mnn_outputs(name),
        )
        if name == READS_STALE_MEMORY:
            actual, expected = ([x.flatten()[: 447 * 447] for x in y.values()] for y in (actual, expected))
        errors[entry["group"]][name] = error(actual, expected)
    print_errors(errors)


def converted_cases():
    errors = defaultdict(dict)
    for name in corpus.CASES:
        file, inputs, expected = corpus.case(name)
        actual = run(mnn_torch.load(file), inputs)
        errors[name.split("/")[0]][name] = error([actual[key] for key in expected], expected)
    print_errors(errors)


def core_ops():
    errors = defaultdict(dict)
    for index, case in enumerate(itertools.chain(*families().values())):
        if case.op.name in CORE_OPS.split() and case.reference is None and len(case.op_types) <= 3:
            errors[case.op.name][f"{case} ({index})"] = error(case.model()(*case.inputs()), case.expected())
    print_errors(errors)


def image_process():
    for image_format in ("GRAY", "RGB", "RGBA"):
        gaps = []
        for kind, method, wrap in itertools.product(KINDS, ("bilinear", "nearest"), ("clamp", "zero")):
            options = {
                "source_format": image_format,
                "dest_format": image_format,
                "filter": method,
                "wrap": wrap,
            }
            for source, size, matrix in trials(kind):
                image = samples.image_in(image_format, *source)
                actual = ops.image_process(image, size, matrix=matrix, **options)
                gaps.append((actual - samples.mnn(image, size, matrix, **options)).abs().flatten())
        gap = torch.cat(gaps)
        share = 1 - gap.count_nonzero() / len(gap)
        print(f"ImageProcess {image_format}: {len(gaps)}, {share:.3%} identical, at most {gap.max():g} apart")


if __name__ == "__main__":
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for table in (published_models, converted_cases, core_ops, image_process):
            table()
