"""Pretrained models of four kinds keep their answers through the default calls.

The data is what packages ship, and no scored sample is calibrated on. Crops of such photographs
show no ImageNet class, so their answers change more easily than those of labelled images.
"""

import copy
import math
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy
import pytest
import torch

import mylib
from examples import samples

pytestmark = pytest.mark.slow

# Where Debian's pocketsphinx-testdata puts them.
SPEECH = sorted(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*.wav"))


def size(model):
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())


def quantized(model, batches):
    small = mylib.quantize(model, batches)
    assert size(model) > 3.3 * size(small)
    return small


def pruned(model, batches):
    small = copy.deepcopy(model)
    # A budget of multiply-adds takes trial cuts, which are slow with a vocabulary.
    budget = {"macs": 0.92} if batches[0].is_floating_point() else {"amount": 0.25}
    before, after = mylib.prune(small, batches[0], calibration=batches, **budget).summary.macs
    assert after <= 0.92 * before
    return small


MOBILE, VIT = "mobilenetv3_small_100.lamb_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.mark.parametrize(
    ("name", "step", "least"),
    [(MOBILE, quantized, 42), (MOBILE, pruned, 26), (VIT, quantized, 42), (VIT, pruned, 33)],
)
def test_an_image_classifier_keeps_its_answers(name, step, least):
    model = pytest.importorskip("timm").create_model(f"hf_hub:timm/{name}", pretrained=True).eval()
    seen, unseen = samples.crops(samples.SEEN, 48), samples.crops(samples.UNSEEN, 48)
    small = step(model, seen.split(16))
    with torch.no_grad():
        assert (small(unseen).argmax(1) == model(unseen).argmax(1)).sum() >= least


@pytest.mark.parametrize(("step", "most"), [(quantized, 1.025), (pruned, 1.1)])
def test_a_decoder_keeps_its_perplexity(step, most):
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    text = " ".join(" ".join(topics[key] for key in ("execmodel", "objects", "types")).split())
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:2048])
    seen, unseen = ids.view(2, 8, 128)
    small = step(model, [seen.view(-1, 32)])  # Short, since pruning samples continuations.
    with torch.no_grad():
        rise = small(unseen, labels=unseen).loss - model(unseen, labels=unseen).loss
    assert math.exp(rise) < most


@pytest.mark.skipif(not SPEECH, reason="needs pocketsphinx-testdata")
@torch.no_grad()
def test_a_speech_recogniser_keeps_its_words():
    transformers, name = pytest.importorskip("transformers"), "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name)

    def with_its_transcript(path):
        with wave.open(str(path)) as file:
            sound = numpy.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        batch = dict(processor(sound, sampling_rate=16000, return_tensors="pt"))
        options = {"language": "en", "return_dict_in_generate": True, "max_new_tokens": 60}
        return batch | {"decoder_input_ids": model.generate(**batch, **options)["sequences"]}

    batches = list(map(with_its_transcript, SPEECH))
    small = quantized(model, batches[:2])
    same = [small(**b).logits.argmax(2)[0] == model(**b).logits.argmax(2)[0] for b in batches[2:]]
    assert torch.cat(same).float().mean() > 0.95
