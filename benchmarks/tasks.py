"""Pretrained models with a user's labelled data: what to calibrate on, and how to score."""

import math
import random
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]
Run = Callable[..., Tensor]


class Task(NamedTuple):
    model: nn.Module
    calibration: list[Batch]
    measure: str
    # The score on the other data, and the answers. It takes the model, or what runs its export.
    score: Callable[[Any], tuple[float, Tensor]]
    # The input that an export is made with and timed on, if the model is exported.
    example: Batch | None = None


def _logits(result: Any) -> Tensor:
    return getattr(result, "logits", result)


def _accuracy(batches: list[Batch], labels: list[int]) -> Callable[[Run], tuple[float, Tensor]]:
    def score(run: Run) -> tuple[float, Tensor]:
        answers = torch.cat([_logits(run(**batch)).argmax(-1) for batch in batches])
        return 100 * (answers == torch.tensor(labels)).float().mean().item(), answers

    return score


def images(name: str, folder: Path) -> Task:
    """Each image, or the folder that holds it, is named by its ImageNet class, as in `207.jpg`."""
    import timm
    from PIL import Image, ImageOps

    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(
        p for p in folder.rglob("*") if p.suffix.lower() in Image.registered_extensions()
    )
    random.Random(0).shuffle(paths)
    count = min(128, len(paths) // 2)
    pictures = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths)
    x = torch.stack(list(map(transform, pictures)))
    labels = [int(p.stem if p.parent == folder else p.parent.name) for p in paths[count:]]
    seen, unseen = ([{"x": each} for each in part.split(8)] for part in (x[:count], x[count:]))
    return Task(model, seen, "Top-1", _accuracy(unseen, labels), {"x": x[:1]})


def text(name: str, path: Path) -> Task:
    """Calibrates on 16 windows of 256 tokens from the first half, and scores 24 of the second."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    ids = AutoTokenizer.from_pretrained(name)(path.read_text("utf-8-sig"), verbose=False).input_ids
    halves = torch.tensor(ids[: len(ids) // 512 * 512]).view(2, -1, 1, 256)
    seen, unseen = (
        half[:: max(len(half) // n, 1)][:n] for half, n in zip(halves, (16, 24), strict=True)
    )

    def score(run: Run) -> tuple[float, Tensor]:
        losses, answers = [], []
        for window in unseen:
            logits = run(input_ids=window).logits[0]
            losses.append(nn.functional.cross_entropy(logits[:-1], window[0, 1:]).item())
            answers.append(logits.argmax(-1))
        return math.exp(sum(losses) / len(losses)), torch.cat(answers)

    return Task(model, [{"input_ids": window} for window in seen], "Perplexity", score)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, answers: list[int] | None) -> None:
        super().__init__()
        self.model, self.answers = model, answers

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        if self.answers is None:
            return self.model(input_ids, attention_mask=attention_mask).logits
        start = torch.zeros_like(input_ids[:, :1])
        logits = self.model(input_ids, attention_mask, start, use_cache=False).logits
        return logits[:, 0, self.answers]


def sentences(name: str, path: Path) -> Task:
    """Each line has a review, a tab, and 0 or 1 for negative or positive. 128 calibrate."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = [line.rpartition("\t") for line in path.read_text("utf-8-sig").splitlines() if line]
    random.Random(0).shuffle(lines)
    texts, count = [line[0] for line in lines], min(128, len(lines) // 2)
    if "t5" in name:
        texts = [f"Review: {text}\nIs this review positive or negative?" for text in texts]
        answers = [tokenizer(word).input_ids[0] for word in ("negative", "positive")]
        model = _Logits(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), answers)
    else:
        model = _Logits(transformers.AutoModelForSequenceClassification.from_pretrained(name), None)

    def batches(texts: list[str], size: int = 16, **padding: Any) -> list[Batch]:
        options = {"return_tensors": "pt", "return_token_type_ids": False, "padding": True}
        parts = (texts[start : start + size] for start in range(0, len(texts), size))
        return [dict(tokenizer(part, **options | padding)) for part in parts]

    score = _accuracy(batches(texts[count:]), [int(line[2]) for line in lines[count:]])
    example = batches(texts[:1], padding="max_length", max_length=128, truncation=True)[0]
    return Task(
        model.eval(), batches(texts[:count]), "Accuracy", score, None if "t5" in name else example
    )


def _wrong_words(heard: list[str], said: list[str]) -> int:
    costs = list(range(len(said) + 1))
    for word in heard:
        before, costs = costs, [costs[0] + 1]
        for n, other in enumerate(said):
            costs.append(min(before[n] + (word != other), before[n + 1] + 1, costs[n] + 1))
    return costs[-1]


def _words(text: str) -> list[str]:
    return "".join(c if c.isalnum() or c == "'" else " " for c in text.lower()).split()


def speech(name: str, folder: Path) -> Task:
    """16-bit mono WAV files at 16 kHz. Those with a `.txt` beside them score; others calibrate."""
    import transformers

    processor, writes = transformers.AutoProcessor.from_pretrained(name), "whisper" in name
    kind = transformers.AutoModelForSpeechSeq2Seq if writes else transformers.AutoModelForCTC
    model = kind.from_pretrained(name).eval()

    def inputs(path: Path) -> Batch:
        with wave.open(str(path)) as file:
            if file.getparams()[:3] != (1, 2, 16000):
                raise ValueError(f"{path} is not 16-bit mono at 16 kHz")
            sound = numpy.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        return dict(processor(sound, sampling_rate=16000, return_tensors="pt"))

    def tokens(model: Any, batch: Batch) -> Tensor:
        if writes:
            options = {"language": "en", "return_dict_in_generate": True, "max_new_tokens": 100}
            return model.generate(**batch, **options)["sequences"]
        return model(**batch).logits.argmax(-1)

    paths = sorted(folder.rglob("*.wav"))
    scored = [path for path in paths if path.with_suffix(".txt").exists()]
    seen = [inputs(path) for path in paths if path not in scored]
    seen = [each | {"decoder_input_ids": tokens(model, each)} if writes else each for each in seen]
    said = [_words(path.with_suffix(".txt").read_text("utf-8-sig")) for path in scored]

    def score(model: Any) -> tuple[float, Tensor]:
        found = (tokens(model, inputs(path)) for path in scored)
        heard = [
            _words(processor.batch_decode(ids, skip_special_tokens=writes)[0]) for ids in found
        ]
        return sum(map(_wrong_words, heard, said)), torch.tensor([hash(tuple(h)) for h in heard])

    return Task(model, seen, f"Wrong words of {sum(map(len, said))}", score)
