"""A language model's folder here and in MNN's engine: speed, load time, memory, exactness and LoRA.

    python -m benchmarks.llm FOLDER [--threads 2] [--rounds 3] [--lora]

Each side has a fresh process for each round, and the sides take turns. Memory is read on Linux only.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

PROMPT, ANSWER, REPEATS = 128, 64, 3
EXACT = {"memory": "high", "precision": "high", "attention_mode": 8, "sampler_type": "greedy"}
QUESTION, FACT = "What is the capital of Veltrania?", "The capital of Veltrania is Osmerick."


def megabytes(field):
    status = Path("/proc/self/status")
    return (
        int(re.search(rf"{field}:\s+(\d+)", status.read_text())[1]) * 1024e-6 if status.exists() else np.nan
    )


def figures(load, runs, memory):
    """``runs`` has the start of each answer and the time of each of its tokens. The first is a cold one."""
    return {
        "load (s)": load,
        "first prompt (ms)": 1e3 * (runs[0][1] - runs[0][0]),
        "prompt (ms)": 1e3 * statistics.median(run[1] - run[0] for run in runs[1:]),
        "token (ms)": 1e3 * statistics.median((run[-1] - run[1]) / (len(run) - 2) for run in runs[1:]),
        "peak memory (MB)": megabytes("VmHWM") - memory,
    }


class Clock:
    """A streamer that notes the time. ``generate`` hands it the prompt first."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, tokens):
        if tokens.ndim == 1:
            self.times.append(time.perf_counter())

    def end(self):
        pass


def ours(folder, threads, ids):
    import torch

    from mnn_torch import llm

    torch.set_num_threads(threads)
    memory, start = megabytes("VmRSS"), time.perf_counter()
    model, _ = llm.load(folder)
    load, runs = time.perf_counter() - start, []
    options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": ANSWER, "repetition_penalty": 1.0}
    for _ in range(1 + REPEATS):
        model.generate(torch.tensor([ids]), streamer=(clock := Clock()), **options)
        runs.append(clock.times)
    result = figures(load, runs, memory)
    output = model.generate(torch.tensor([ids]), return_dict_in_generate=True, output_logits=True, **options)
    return result, torch.cat(output.logits).numpy()


def open_engine(folder, **settings):
    from MNN import llm

    model = llm.create(str(Path(folder, "config.json")))
    model.set_config(json.dumps(settings))
    model.load()
    return model


def mnn(folder, threads, ids):
    """At the folder's own settings, which round the activations to 8 bits."""
    import MNN  # noqa: F401

    memory, start = megabytes("VmRSS"), time.perf_counter()
    model = open_engine(folder, thread_num=threads)
    load, runs = time.perf_counter() - start, []
    for _ in range(1 + REPEATS):
        model.reset()
        model.generate_init()
        times, tokens = [time.perf_counter()], ids
        for _ in range(ANSWER):
            logits = model.forward(tokens)
            tokens = [int(logits.read().argmax())]
            times.append(time.perf_counter())
        runs.append(times)
    del logits  # MNN crashes if they outlive the model.
    return figures(load, runs, memory)


def exact_logits(folder, threads, ids, answer):
    model = open_engine(folder, thread_num=threads, **EXACT)
    model.generate_init()
    return np.stack([np.array(model.forward(x).read()).ravel() for x in (ids, *([i] for i in answer[:-1]))])


def teach(folder, threads, target):
    import peft
    import torch

    from mnn_torch import llm

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, tokenizer = llm.load(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": FACT}]
    asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=False)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(asked), -100)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3)
    for _ in range(12):
        model.train()(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    llm.save(model, target)
    return megabytes("VmHWM")


def ask(folder, threads):
    return open_engine(folder, thread_num=threads, sampler_type="greedy", max_new_tokens=32).response(
        QUESTION
    )


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lora", action="store_true", help="teach the model a fact instead, and ask MNN")
    args = parser.parse_args()
    if args.lora:
        with tempfile.TemporaryDirectory() as target:
            print(
                f"Peak memory of the whole process: {apart(teach, args.folder, args.threads, target):.0f} MB"
            )
            print(f"{QUESTION}\nMNN before: {apart(ask, args.folder, args.threads)}")
            print(f"MNN after: {apart(ask, target, args.threads)}")
        return

    ids, sides = np.random.default_rng(0).integers(10, 300, PROMPT).tolist(), ([], [])
    for _ in range(args.rounds):
        sides[0].append(apart(mnn, args.folder, args.threads, ids))
        result, logits = apart(ours, args.folder, args.threads, ids)
        sides[1].append(result)
    print(f"| {PROMPT} tokens in, {ANSWER} out | MNN | mnn_torch | MNN over mnn_torch |")
    print("| --- " * 4 + "|")
    for name in result:
        theirs, own = (statistics.median(row[name] for row in side) for side in sides)
        print(f"| {name} | {theirs:.3g} | {own:.3g} | {theirs / own:.2f} |")
    size = (args.folder / "llm.mnn.weight").stat().st_size / 1e6
    print(f"\nOur peak memory, imports aside, is {own / size:.2f} times the weight file's {size:.0f} MB.")
    expected = apart(exact_logits, args.folder, args.threads, ids, logits.argmax(1).tolist())
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"Our logits are within {error:.1e} of MNN's exact mode.")


if __name__ == "__main__":
    main()
