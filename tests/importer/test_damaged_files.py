"""A damaged file loads or raises ``MNNError``: no other exception, crash or hang."""

import random
import warnings

import pytest

import mnn_torch
from mnn_torch import data
from tests.cases import families
from tests.support import corpus

REAL = ("mnist8-fp16", "tiny-linear", "resize-blend", "rnnt-joiner-wq", "wechat-qr-superres-caffe")


def damaged(content, generator):
    if generator.random() < 0.2:
        return content[: generator.randrange(len(content))]
    result = bytearray(content)
    for _ in range(generator.choice((1, 1, 2, 8))):
        result[generator.randrange(len(result))] ^= generator.choice((1, 2, 0x40, 0x80, 0xFF))
    return bytes(result)


def count_refusals(files, seed, trials):
    generator, refusals = random.Random(seed), 0
    for _ in range(trials):
        try:
            with warnings.catch_warnings(action="ignore"):
                mnn_torch.load(damaged(generator.choice(files), generator))
        except mnn_torch.MNNError as error:
            assert str(error).startswith("<bytes>: ")
            assert "\n" not in str(error)
            refusals += 1
    return refusals


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_damaged_cases(seed):
    """These files are almost all structure, so nearly every flip lands on something that matters."""
    files = [case.file for cases in families().values() for case in cases]
    assert 0 < count_refusals([*files, data.UPSCALER.read_bytes()], seed, 500) < 500


@pytest.mark.slow
@corpus.needs_corpus
@pytest.mark.parametrize("name", REAL)
def test_damaged_real_models(name):
    assert 0 < count_refusals([corpus.path(name).read_bytes()], 0, 200) < 200
