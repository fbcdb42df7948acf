"""torch's own attention and transformer layers, quantized."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mylib
from tests.quantization.networks import distance


@given(
    st.sampled_from([(), (3,)]),
    st.fixed_dictionaries(
        {"batch_first": st.booleans(), "bias": st.booleans(), "kdim": st.sampled_from([None, 6])}
    ),
    st.fixed_dictionaries({"need_weights": st.booleans(), "average_attn_weights": st.booleans()}),
    st.sampled_from([None, torch.bool, torch.float32]),
    st.booleans(),
)
def test_without_rounding_it_is_torchs_attention(batch, options, asked, masks, each_head):
    def tokens(length, width):
        x = torch.randn(*batch, length, width)
        return x.transpose(0, 1) if batch and not options["batch_first"] else x

    def mask(*shape):
        hidden = (torch.rand(shape) < 0.3) & (torch.arange(5) > 0)
        return hidden if masks is torch.bool else torch.randn(shape).masked_fill(hidden, -torch.inf)

    model = nn.MultiheadAttention(8, 2, **options)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    inputs = tokens(4, 8), tokens(5, options["kdim"] or 8), tokens(5, 8)
    if masks:
        heads = [2 * sum(batch or [1])] * each_head
        asked = asked | {"key_padding_mask": mask(*batch, 5), "attn_mask": mask(*heads, 4, 5)}
    aware = mylib.prepare_qat(model, inputs)
    quantizers = [module for module in aware.modules() if isinstance(module, mylib.FakeQuantize)]
    assert len(quantizers) == 8
    for quantizer in quantizers:
        quantizer.disable_fake_quant()
    torch.testing.assert_close(aware(*inputs, **asked), model(*inputs, **asked))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_encoder_runs_in_integers(dynamo, tmp_path):
    from tests.quantization.runtime import Exported

    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.Sequential(nn.TransformerEncoder(layer, 2)).eval(), torch.randn(4, 5, 32)
    small = mylib.convert_qat(mylib.prepare_qat(model, x))
    exported = Exported(small, x, tmp_path, dynamo, free=[0, 1])
    assert exported.stored["MatMulInteger"] == 12
    other = torch.randn(2, 7, 32)
    assert 0 < distance(exported(other), model(other)) < 0.03
    assert 0 < distance(small(other), model(other)) < 0.03
