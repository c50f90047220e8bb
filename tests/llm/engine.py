"""MNN's own LLM engine at its exact settings, in the oracle's child process."""

import json

import numpy as np

from tests.support import oracle

EXACT = {
    "memory": "high",
    "precision": "high",
    "attention_mode": 8,
    "thread_num": 1,
    "sampler_type": "greedy",
}


def _open(folder, settings):
    from MNN import llm

    model = llm.create(f"{folder}/config.json")
    model.set_config(json.dumps(EXACT | settings))
    model.load()
    return model


def _logits(folder, ids, steps, settings):
    model, found = _open(folder, settings), []
    model.generate_init()
    for _ in range(steps):
        found.append(np.array(model.forward(ids).read()).reshape(-1))
        ids = [int(found[-1].argmax())]
    return np.stack(found)


def _encode(folder, texts):
    model = _open(folder, {})
    return [list(model.tokenizer_encode(text)) for text in texts]


def logits(folder, ids, steps=1, **settings):
    """The last position's logits for the prompt, and then for each token that they choose."""
    return oracle.call(_logits, str(folder), [int(i) for i in ids], steps, settings)


def encode(folder, texts):
    return oracle.call(_encode, str(folder), list(texts))
