"""Fuzz the reader, the weight codecs and the writer with atheris. See docs/format.md.

python -m fuzz.fuzz_format CORPUS_FOLDER [libFuzzer flags]
"""

import contextlib
import sys
import warnings
from pathlib import Path

import atheris
import flatbuffers  # noqa: F401  (imported here to keep it out of the instrumented set)
import numpy  # noqa: F401

with atheris.instrument_imports(include=["mnn_torch"]):
    from mnn_torch.format import MNNError
    from tests.format.models import exercise, samples

CAPS = ["-max_total_time=1200", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]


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
    atheris.Setup([sys.argv[0], *CAPS, f"-artifact_prefix={corpus}/", *sys.argv[1:]], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
