"""The ways to multiply that only some processors take give torch's own numbers."""

import pytest
import torch

from tunelathe.models import products


@pytest.mark.parametrize("rows", [1, 3, 5, 70])
@pytest.mark.parametrize(
    ("processor", "way"),
    [("AMD with AVX-512", products._by_onednn), ("AMD", products._in_slices), ("Intel", products._weights_first)],
)
def test_the_product_is_the_same_with_a_bias_or_a_transposed_weight(monkeypatch, processor, way, rows):
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: "512" in processor)
    monkeypatch.setattr(products, "_is_made_by", lambda maker: maker in processor)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300).requires_grad_(False), torch.randn(1, rows, 256)
    expected = layer(x)
    products.use_for_inference(layer)
    assert layer.forward.func is way
    torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        products.linear(expected[0], layer.weight.T), expected[0] @ layer.weight, atol=1e-5, rtol=0
    )
