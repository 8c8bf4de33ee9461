"""The way to multiply that only some processors take gives torch's own numbers."""

import pytest
import torch

from tunelathe.models import products


@pytest.mark.parametrize("rows", [1, 3, 5, 70])
def test_the_product_is_the_same_with_a_bias_or_a_transposed_weight(monkeypatch, rows):
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: True)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300).requires_grad_(False), torch.randn(1, rows, 256)
    expected = layer(x)
    products.use_for_inference(layer)
    assert layer.forward.func is products._by_onednn
    torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        products.linear(expected[0], layer.weight.T), expected[0] @ layer.weight, atol=1e-5, rtol=0
    )
