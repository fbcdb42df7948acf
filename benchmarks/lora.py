"""The peak of a LoRA step on pretrained language models, with and without `save_memory`.

It needs the `peers` extra, and downloads the models from the Hugging Face hub.
"""

import copy
import functools
import warnings
from typing import Any

import peft
import timing
import torch
from transformers import AutoModelForCausalLM

import mylib

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")


def step(model: Any, ids: torch.Tensor) -> None:
    torch.manual_seed(0)
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.set_defaults(rounds=3)
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    timing.start(options)
    ids = torch.randint(1000, (2, 256), device=options.device)
    for name in MODELS:
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        config = peft.LoraConfig(target_modules="all-linear")
        plain = peft.get_peft_model(base, config).to(options.device).train()
        for label in ("", ", checkpointed"):
            if label:
                plain.gradient_checkpointing_enable({"use_reentrant": False})
            models = {"plain": plain, "saving": mylib.save_memory(copy.deepcopy(plain))}
            steps = {key: functools.partial(step, model, ids) for key, model in models.items()}
            before, after = (timing.peak_bytes(each, options.device) for each in steps.values())
            for ours, theirs in zip(*(each.parameters() for each in models.values()), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad)
            times = timing.race(steps, options)
            rows.append([name.partition("/")[2] + label, f"{before / 1e6:.0f}"])
            rows[-1] += [f"{after / before - 1:+.0%}", f"{times['saving'] / times['plain']:.2f}"]
    timing.print_table(("", "Plain peak, MB", "With `save_memory`", "Time"), rows)


if __name__ == "__main__":
    main()
