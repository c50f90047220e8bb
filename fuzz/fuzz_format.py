"""Fuzz the reader, the weight codecs and the writer with atheris. See docs/format.md.

python -m fuzz.fuzz_format CORPUS_FOLDER [libFuzzer flags]
"""

import contextlib
import random
import sys
import warnings
from pathlib import Path

import atheris
import flatbuffers  # noqa: F401  (imported here to keep it out of the instrumented set)
import numpy as np

with atheris.instrument_imports(include=["mnn_torch"]):
    from mnn_torch.format import MNNError, read, write
    from mnn_torch.format.schema import Blob, Convolution2D, Table
    from mnn_torch.format.slots import Kind, slots
    from tests.format.models import exercise, samples

CAPS = ["-max_total_time=1200", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]
INTS = [-(2**31), -129, -128, -1, 0, 1, 2, 3, 4, 6, 8, 14, 19, 127, 384, 2**16, 2**31 - 1]
FLOATS = [0.0, 1e-45, 1e-7, -1.0, 1.0, 65520.0, 3e38, -3e38, float("inf"), float("nan")]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Mutate the bytes, or one field of a weight record: raw mutations seldom get past the reader."""
    rng = random.Random(seed)
    with contextlib.suppress(MNNError):
        net = read(data)
        layers = [op.main for op in net.oplists if isinstance(op.main, Convolution2D | Blob)]
        if layers and rng.random() < 0.8:
            p = rng.choice(layers)
            mutate_field(rng.choice([p, *(x for x in vars(p).values() if isinstance(x, Table))]), rng)
            if len(changed := write(net)) <= max_size:
                return changed
    return atheris.Mutate(data, max_size)


def mutate_field(record: Table, rng: random.Random) -> None:
    slot = rng.choice(slots(type(record)))
    value = getattr(record, slot.name)
    if slot.kind is Kind.SCALAR:
        value = slot.element(rng.choice(FLOATS if slot.element is float else INTS))
    elif slot.kind is Kind.NUMBERS:
        value = rng.choices(INTS, k=rng.randrange(6))
    elif slot.kind is Kind.ARRAY and value.dtype.kind == "f" and value.size and rng.random() < 0.5:
        value = value.copy()
        value[rng.randrange(value.size)] = rng.choice(FLOATS)
    elif slot.kind is Kind.ARRAY:
        raw = atheris.Mutate(value.tobytes() or b"\0", value.nbytes + 16)
        value = np.frombuffer(raw, value.dtype, len(raw) // value.itemsize)
    elif slot.kind is Kind.TABLE:
        value = None if value else slot.element()
    setattr(record, slot.name, value)


def one_input(data: bytes) -> None:
    with contextlib.suppress(MNNError):
        exercise(data)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(samples()):
        (corpus / f"seed-{number}").write_bytes(data)
    warnings.simplefilter("error")
    atheris.Setup(
        [sys.argv[0], *CAPS, f"-artifact_prefix={corpus}/", *sys.argv[1:]], one_input, custom_mutator=mutate
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
