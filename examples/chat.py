"""Quantizes a small chat model, saves and reloads it, and compares it with float.

It needs transformers, and downloads the model from the Hugging Face hub.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mylib


def answer(model: Any, tokenizer: Any, question: str, tokens: int) -> tuple[str, float]:
    """And the tokens a second."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    started = time.perf_counter()
    found = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    new = found[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), len(new) / (
        time.perf_counter() - started
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, default=8)
    parser.add_argument("--text", type=Path, help="UTF-8. The default is Python's own manual")
    parser.add_argument("--windows", type=int, default=16, help="of 256 tokens, to calibrate on")
    parser.add_argument("--tokens", type=int, default=60, help="in an answer, at most")
    parser.add_argument("--output", type=Path, help="a folder to keep the quantized model in")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    ids = tokenizer(text, verbose=False).input_ids
    if len(ids) < 512 * options.windows:
        parser.error(f"the text has {len(ids)} tokens, and {512 * options.windows} are needed")
    halves = torch.tensor(ids[: len(ids) // 512 * 512]).view(2, -1, 1, 256)
    seen, unseen = halves[:, :: halves.shape[1] // options.windows][:, : options.windows]

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as spare, torch.no_grad():
        mylib.quantize(model, list(seen), options.bits).save_pretrained(options.output or spare)
        small = mylib.load_quantized(AutoModelForCausalLM, options.output or spare)
        for name, each in (("float32", model), (f"{options.bits} bits", small)):
            loss = sum(each(window, labels=window).loss.item() for window in unseen) / len(unseen)
            said, speed = answer(each, tokenizer, options.question, options.tokens)
            megabytes = each.get_memory_footprint() / 1e6
            print(
                f"\n{name}: {speed:.1f} tokens a second, {megabytes:.0f} MB, "
                f"perplexity {math.exp(loss):.2f}\n{said}"
            )


if __name__ == "__main__":
    main()
