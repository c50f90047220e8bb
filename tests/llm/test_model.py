"""A folder's model against MNN's engine, and as a transformers model."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers

from mnn_torch import llm
from mnn_torch.llm.layers import Packed
from tests.llm import folders
from tests.llm.checks import (
    PROMPT,
    assert_batch_equals_single_runs,
    assert_engine_agrees,
    assert_near,
    greedy,
)

IDS = torch.tensor([PROMPT])
KINDS = {
    "tied": {},
    "separate": {"tied": False},
    "int8": {"bits": 8, "symmetric": True},
    "fp16": {"bits": "fp16"},
    "window": {"window": True, "attn_scale": 0.6},
    "sinks and shared keys": {"window": True, "unusual": True},
    "recurrent": {"recurrent": True},
}


@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_the_engine_alone_and_in_a_batch(kind, tmp_path):
    model, _ = llm.load(folders.build(tmp_path, **KINDS[kind]))
    assert_engine_agrees(model, tmp_path)
    assert_batch_equals_single_runs(model)


@pytest.mark.parametrize("kind", ["window", "recurrent"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_prompt_in_pieces_equals_the_whole(kind, mode, tmp_path):
    model, _ = llm.load(folders.build(tmp_path, **KINDS[kind]))
    ids, cache, parts = torch.randint(300, (2, 300)), transformers.DynamicCache(), []
    for i, piece in enumerate(ids.split([7, 1, 240, 1, 50, 1], 1)):
        with (mode if i % 3 != 2 else torch.no_grad)():
            parts.append(model(piece, past_key_values=cache).logits)
    assert cache.get_seq_length() == 300
    assert_near(torch.cat(parts, 1), model(ids).logits, 1e-5)


def test_the_cache_is_not_copied_for_each_token(folder):
    model, _ = llm.load(folder)
    with torch.no_grad():
        cache = model(IDS).past_key_values
        before = [keys.data_ptr() for keys, _ in cache.layers[0].memories[0].buffers.values()]
        for _ in range(20):
            model(IDS[:, :1], past_key_values=cache)
    assert [keys.data_ptr() for keys, _ in cache.layers[0].memories[0].buffers.values()] == before


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {}], ids=str)
def test_searches_agree_with_and_without_the_cache(options, folder):
    model, _ = llm.load(folder)
    ids = torch.tensor([PROMPT + PROMPT[:5]])
    expected = model.generate(ids, do_sample=False, use_cache=False, num_beams=options.get("num_beams", 1))
    assert torch.equal(model.generate(ids, do_sample=False, **options), expected)


def test_the_loss_of_a_padded_or_packed_batch_is_that_of_its_sequences(folder):
    model, _ = llm.load(folder)
    first, second = IDS, IDS[:, 2:7]
    losses = [model(x, labels=x).loss * (x.shape[1] - 1) for x in (first, second)]
    ids = torch.cat([first, torch.cat([torch.zeros(1, 6).long(), second], 1)])
    mask = torch.tensor([[1] * 11, [0] * 6 + [1] * 5])
    assert_near(model(ids, mask, labels=ids).loss, sum(losses) / 14, 1e-6)
    positions = torch.tensor([[*range(11), *range(5)]])
    logits = model(torch.cat([first, second], 1), position_ids=positions, use_cache=False).logits
    assert_near(logits[:, 11:], model(second).logits, 1e-5)


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8, "fp16"])
def test_packed_layers_have_the_values_and_gradients_of_the_plain_import(bits, tmp_path):
    import mnn_torch

    model, _ = llm.load(folders.build(tmp_path, bits=bits, tied=False))
    plain = mnn_torch.load(tmp_path / "llm.mnn", outputs="logits", batching="graph")
    x = torch.randn(1, 11, folders.WIDTH, requires_grad=True)
    positions = torch.arange(11).int()[None]
    expected = plain.run_graph(x.transpose(0, 1), torch.zeros(()), positions, torch.zeros(1).int())
    found = model(inputs_embeds=x).logits
    assert_near(found, expected, 1e-5)
    assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (found, expected)), 1e-4)
    assert all(layer.matrix is not None for layer in model.modules() if isinstance(layer, Packed))


@pytest.mark.parametrize("kind", ["recurrent", "sinks and shared keys"])
def test_checkpointing_keeps_less_and_gives_the_same_gradients(kind, tmp_path):
    model, runs = llm.load(folders.build(tmp_path, **KINDS[kind]))[0].train(), []
    for _ in range(2):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x
        ):
            loss = model(IDS, labels=IDS).loss
        gradients = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])
        runs.append((sum(kept), torch.cat([x.flatten() for x in gradients])))
        model.activation_checkpointing_enable()
    assert runs[1][0] < runs[0][0] / 2
    assert_near(runs[1][1], runs[0][1], 1e-6)


def test_unpacking_gives_tied_trainable_weights(folder):
    model, _ = llm.load(folder)
    expected = greedy(model)
    assert model.unpack().embed_tokens.weight is model.get_output_embeddings().weight
    assert_near(greedy(model), expected, 1e-5)
    model(IDS, labels=IDS).loss.backward()
    assert all(x.grad.abs().sum() > 0 for x in model.parameters())
    fresh, _ = llm.load(folder)
    fresh.load_state_dict({key: 2 * x for key, x in model.state_dict().items()})
    assert torch.equal(fresh.model.lm_head.weight, 2 * model.model.lm_head.weight)


def test_a_write_to_a_packed_weight_takes_effect(folder):
    layer = llm.load(folder)[0].model.layers[0].mlp.up_proj
    assert (layer.weight.shape, layer.weight.dtype, layer.matrix is None) == ((96, 64), torch.float32, False)
    layer.weight.data *= 0
    layer.weight[0] = 1
    assert layer(torch.ones(64))[:2].tolist() == [64, 0]


def test_copies_and_other_types(folder):
    model, _ = llm.load(folder)
    expected = greedy(model)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(greedy(other), expected)
    for dtype, tolerance in (torch.float64, 1e-5), (torch.bfloat16, 0.1):
        logits = llm.load(folder, dtype=dtype)[0](IDS).logits
        assert logits.dtype == dtype
        assert_near(logits[0, -1].float(), expected[0], tolerance)
    with torch.autocast("cpu"):
        assert_near(model(IDS).logits[0, -1].float(), expected[0], 0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_keep_late_positions_exact(dtype, folder):
    positions = torch.arange(70001, 70012)[None]
    expected = llm.load(folder)[0](IDS, position_ids=positions).logits
    found = llm.load(folder)[0].to(dtype)(IDS, position_ids=positions).logits
    assert_near(found.float(), expected, 10 * torch.finfo(dtype).eps)


def test_pipeline_and_streamer(folder, capsys):
    model, tokenizer = llm.load(folder)
    chat = [{"role": "user", "content": "Hello"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model.generate(**inputs, do_sample=False, streamer=transformers.TextStreamer(tokenizer, skip_prompt=True))
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    answer = pipeline(chat, do_sample=False, max_new_tokens=12, skip_special_tokens=False)
    assert answer[0]["generated_text"][-1]["content"] + "\n" == capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("how", ["lora", "checkpointed", "unpacked"])
def test_trainer_lowers_the_loss(how, folder, tmp_path):
    import peft

    model, tokenizer = llm.load(folder)
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    model = model.unpack() if how == "unpacked" else peft.get_peft_model(model, config)
    data = [tokenizer(text) for text in ("Hello, world!", "The quick brown fox jumps")]
    settings = {"max_steps": 8, "learning_rate": 1e-2, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tmp_path / "run", gradient_checkpointing=how == "checkpointed", **settings
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, train_dataset=data, eval_dataset=data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.1
    assert list((tmp_path / "run/checkpoint-8").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"do_sample": True, "top_k": 40, "top_p": 0.9, "min_p": 0.1, "max_new_tokens": 12}),
        (
            {"temperature": 0.8, "typical": 0.95, "topK": 7},
            {"temperature": 0.8, "typical_p": 0.95, "top_k": 7},
        ),
        ({"sampler_type": "penalty", "penalty": 1.1}, {"do_sample": False, "repetition_penalty": 1.1}),
        (
            {"sampler_type": "topP", "repetition_penalty": 2},
            {"top_k": 0, "min_p": None, "repetition_penalty": None},
        ),
    ],
)
def test_sampling_settings(settings, expected, folder):
    config = llm.load(folders.configure(folder, **settings))[0].generation_config
    assert {key: getattr(config, key) for key in expected} == expected
    assert config.eos_token_id == [2]


def test_other_parts_are_announced(folder):
    with warnings.catch_warnings(action="error"):
        llm.load(folder)
    with pytest.warns(UserWarning, match="text only, without its vision and audio parts"):
        llm.load(folders.configure(folder, is_visual=True, is_audio=True))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"input_ids": IDS[0]}, ValueError, "batch, length"),
        ({"input_ids": IDS + 300}, IndexError, "0 to 319"),
        ({"input_ids": -IDS}, IndexError, "0 to 319"),
        ({"input_ids": IDS, "attention_mask": torch.ones(1, 3)}, ValueError, r"attention_mask of \[1, 11\]"),
        ({}, ValueError, "input_ids or inputs_embeds"),
    ],
)
def test_bad_inputs_are_explained(inputs, error, message, folder):
    with pytest.raises(error, match=message):
        llm.load(folder)[0](**inputs)
