import pytest
import torch

from lm_eval_uspace.model.engine import packing

pytestmark = pytest.mark.skipif(not packing._has_onednn(), reason="this torch has no oneDNN")


@pytest.fixture(params=["this processor", "one without bfloat16", "one with little memory too"])
def processor(request, monkeypatch):
    monkeypatch.setattr(packing, "WIDENED_AT_ONCE", 96 * 16)  # Four pieces, the last one short.
    if request.param == "one with little memory too":
        monkeypatch.setattr(packing, "free_bytes", lambda _: 0)
    if request.param != "this processor":
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [(1,), (3, 1), (32, 1), (2, 17), (9,)])
@torch.inference_mode()
def test_a_fast_product_is_the_exact_one_rounded_once(processor, bias, rows):
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 53, bias=bias, dtype=torch.bfloat16)
    inputs = torch.randn(*rows, 96).bfloat16()
    exact = inputs.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
    with packing.PackedWeights(layer).activated():
        assert "forward" in vars(layer)
        product = layer(inputs)
    assert product.dtype == torch.bfloat16
    torch.testing.assert_close(product.double(), exact, rtol=2**-8, atol=1e-6)
    assert "forward" not in vars(layer)
