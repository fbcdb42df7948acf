"""Quantized models inside PyTorch, beside float32, torch.ao, torchao and ONNX Runtime.

It needs the `peers` and `test` extras, and downloads a model from the Hugging Face hub.
"""

import argparse
import copy
import functools
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import tasks
import timing
import torch
import transformers
from accuracy import MODELS, Exported
from torch import nn

import mylib

sys.path.append(str(Path(__file__).parents[1]))
from examples import samples

TOKENS = 32


def peers_of(model: nn.Module) -> dict[str, nn.Module]:
    import torchao.quantization as torchao

    found = {"torch.ao, dynamic int8": torch.ao.quantization.quantize_dynamic(model, {nn.Linear})}
    for name, config in (
        ("torchao, int8 weights", torchao.Int8WeightOnlyConfig()),
        ("torchao, dynamic int8", torchao.Int8DynamicActivationInt8WeightConfig()),
    ):
        torchao.quantize_(found.setdefault(name, copy.deepcopy(model)), config)
    return found


def uncalibrated(model: nn.Module, x: Any, bits: int) -> Any:
    return mylib.convert_qat(mylib.prepare_qat(model, x, bits))


def generate(model: Any) -> None:
    prompt = torch.arange(100, 104, device=model.device)[None]
    model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)


def decoding(models: dict[str, Any], task: Any, options: argparse.Namespace) -> None:
    prompt = torch.randint(1000, (1, 256), device=options.device)
    models = {name: model.to(options.device) for name, model in models.items()}
    steps = timing.race({n: functools.partial(generate, m) for n, m in models.items()}, options)
    prompts = timing.race({n: functools.partial(m, prompt) for n, m in models.items()}, options)
    rows = []
    for name, model in models.items():
        row = [name, f"{TOKENS / steps[name]:.1f}", f"{steps['float32'] / steps[name]:.2f}×"]
        row += [f"{prompts['float32'] / prompts[name]:.2f}×"]
        if name.startswith(("mylib", "float")):
            stored = {t.data_ptr(): t.nbytes for t in model.state_dict().values()}
            peak = timing.peak_bytes(functools.partial(generate, model), options.device)
            row += [f"{sum(stored.values()) / 1e6:.0f} + {peak / 1e6:.1f}"]
        else:
            row += [""]
        rows.append([*row, f"{task.score(model.cpu())[0]:.1f}" if task else ""])
    header = "", "Tokens a second", "Speed", "Prompt of 256", "MB: weights + peak", "Perplexity"
    timing.print_table(header, rows)


def pretrained(options: argparse.Namespace) -> None:
    task = tasks.text(options.model, options.text)
    models = {"float32": task.model}
    for bits in (8, 4):
        models[f"mylib, {bits} bits"] = mylib.quantize(task.model, task.calibration, bits)
    decoding(models | (peers_of(task.model) if options.device.type == "cpu" else {}), task, options)


def wide(options: argparse.Namespace) -> None:
    """Four layers of Llama 3.2 1B's widths, with random weights."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=2048, num_hidden_layers=4, **sizes)
    models = {"float32": transformers.LlamaForCausalLM(config).eval()}
    for bits in (8, 4):
        models[f"mylib, {bits} bits"] = uncalibrated(
            models["float32"], torch.ones(1, 2).long(), bits
        )
    decoding(models, None, options)


def batches(options: argparse.Namespace) -> None:
    """Pretrained encoders and image models, calibrated on the examples' inputs."""
    import timm

    images, rows = samples.crops(samples.SEEN, 32).split(8), []
    names = [name for name in MODELS["images"] if not ("50" in name or "small" in name)]
    cases = [
        (n, timm.create_model(f"hf_hub:{n}", pretrained=True), images, images[0]) for n in names
    ]
    name = MODELS["sentences"][0]
    encoder = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    cases.append((name, encoder, samples.sentences(name)[0], torch.randint(1000, 9000, (8, 128))))
    for name, model, calibration, x in cases:
        small = mylib.quantize(model.eval(), calibration).to(options.device)
        row, model = [name], model.to(options.device)
        for part in (x[:1].to(options.device), x.to(options.device)):
            work = {
                "float": functools.partial(model, part),
                "mylib": functools.partial(small, part),
            }
            times = timing.race(work, options)
            row.append(f"{times['float'] / times['mylib']:.2f}×")
        rows.append(row)
    timing.print_table(("", "Batch 1", "Batch 8"), rows)


class _Each(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x) for layer in self], -1)


def kernel(options: argparse.Namespace) -> None:
    """One token through layers that together exceed the caches."""
    layers = _Each(nn.Linear(2048, 8192, bias=False) for _ in range(16))
    x, block = torch.randn(1, 2048), torch.ones(2**26)
    work: dict[str, Any] = {"A read of memory": block.sum}
    sizes = {"A read of memory": block.nbytes}
    with tempfile.TemporaryDirectory() as folder:
        for bits in (8, 4):
            small = uncalibrated(layers, x, bits)
            torch.onnx.export(
                small, (x,), path := Path(folder, "m"), input_names=["x"], dynamo=False
            )
            runtime = "MatMulNBits" if bits == 4 else "MatMulInteger"
            for name, run in (("mylib", small), (runtime, Exported(path, options.threads))):
                work[f"{name}, {bits} bits"] = functools.partial(run, x=x)
                sizes[f"{name}, {bits} bits"] = sum(each.nbytes for each in small.buffers())
    times = timing.race(work, options)
    rows = [[n, timing.milliseconds(t), f"{sizes[n] / t / 1e9:.1f}"] for n, t in times.items()]
    timing.print_table(("", "ms", "GB/s"), rows)


def main() -> None:
    parts = {each.__name__: each for each in (pretrained, wide, batches, kernel)}
    parser = timing.command_line(__doc__)
    parser.add_argument("--text", type=Path, help="to calibrate and score the pretrained model on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.set_defaults(rounds=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    timing.start(options)
    for name in options.only:
        if name == "pretrained" and not options.text:
            print("Without --text, the pretrained model is left out.\n")
            continue
        with torch.no_grad():
            parts[name](options)


if __name__ == "__main__":
    main()
