"""The ways to multiply that only some processors take give torch's own numbers."""

import pytest
import torch

from tunelathe.models import products


@pytest.mark.parametrize("maker", ["AMD", "Intel"])
def test_the_product_is_the_same_with_a_bias_or_a_transposed_weight(monkeypatch, maker):
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: maker == "AMD")
    monkeypatch.setattr(products, "_is_intel", lambda: maker == "Intel")
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300).requires_grad_(False), torch.randn(2, 5, 256)
    expected = layer(x)
    products.use_for_inference(layer)
    assert layer.forward.func is products.linear
    torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        products.linear(expected[0], layer.weight.T), expected[0] @ layer.weight, atol=1e-5, rtol=0
    )
