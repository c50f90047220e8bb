"""What the tests of built and of exported folders share."""

import numpy as np
import peft
import torch

from tests.llm import engine

PROMPT = [5, 40, 41, 7, 99, 3, 64, 12, 90, 33, 21]


def assert_near(found, expected, tolerance=1e-4):
    found, expected = (np.asarray(x.detach().cpu() if torch.is_tensor(x) else x) for x in (found, expected))
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


def greedy(model, ids=PROMPT, steps=4):
    """The logits of each step of greedy decoding."""
    options = {
        "do_sample": False,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    ids = torch.tensor([list(ids)], device=model.device)
    return torch.cat(model.generate(ids, max_new_tokens=steps, **options).logits)


def assert_engine_agrees(model, folder, tolerance=1e-4, **settings):
    assert_near(engine.logits(folder, PROMPT, 4, **settings), greedy(model), tolerance)


def trained(model, targets="all-linear", **options):
    """``model`` with a LoRA adapter that two steps have moved well away from zero."""
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=targets, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config)
    ids = torch.tensor([PROMPT], device=model.device)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-2)
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def assert_batch_equals_single_runs(model):
    """With padding on the left, on the right and in the middle, then two more steps from the cache."""
    mask = torch.tensor([[1] * 11, [0] * 4 + [1] * 7, [1] * 6 + [0] * 5, [1, 0, 0] + [1] * 8])
    ids = torch.randint(100, mask.shape)
    options = {
        "do_sample": False,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    with torch.no_grad():
        together = model(ids, mask).logits
    steps = torch.stack(model.generate(ids, attention_mask=mask, max_new_tokens=3, **options).logits, 1)
    for row, real, logits, decoded in zip(ids, mask.bool(), together, steps, strict=True):
        assert_near(logits[real], model(row[real][None]).logits[0], 1e-5)
        assert_near(decoded, greedy(model, row[real].tolist(), 3), 1e-5)
