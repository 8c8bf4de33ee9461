"""bfloat16 attention on a CPU, against torch's own in float32."""

import pytest
import torch
import torch.nn.functional as F

from tunelathe.train.kernels.cpu_attention import CpuAttention


def both_ways(nodes, keys, heads, key_heads):
    """Our output and gradients, each beside torch's."""
    torch.manual_seed(0)
    query, upstream = torch.randn(2, 1, heads, nodes, 16).bfloat16()
    key, value = torch.randn(2, 1, key_heads, keys, 16).bfloat16()
    own_place = torch.arange(keys - nodes, keys)[:, None]
    hidden = (torch.arange(keys) > own_place) | ((torch.rand(nodes, keys) < 0.2) & (torch.arange(keys) != own_place))
    mask = torch.where(hidden, -torch.inf, 0.0)

    def results(attend, dtype):
        states = [each.to(dtype).requires_grad_() for each in (query.clone(), key.clone(), value.clone())]
        output = attend(*states, mask.to(dtype))
        return [output, *torch.autograd.grad(output, states, upstream.to(dtype))]

    ours = results(lambda *given: CpuAttention.apply(*given, 0.25), torch.bfloat16)
    exact = results(lambda *given: F.scaled_dot_product_attention(*given, scale=0.25, enable_gqa=True), torch.float32)
    return list(zip(ours, exact, strict=True))


def error(ours, exact):
    return (ours.float() - exact).norm() / exact.norm()


@pytest.mark.parametrize("sizes", [(1, 5, 2, 2), (30, 30, 4, 1), (171, 200, 6, 2)])
def test_its_output_and_gradients_are_torchs(sizes):
    assert all(error(*pair) < 0.01 for pair in both_ways(*sizes))


@pytest.mark.parametrize("autocast", [False, True])
def test_large_scores_keep_their_differences(autocast):
    with torch.autocast("cpu", enabled=autocast):
        query, key = torch.full((1, 1, 1, 2), 64.0), torch.tensor([[[[64, 0], [64, 2**-6]]]])
        value = torch.tensor([[[[0.0, 0], [1, 1]]]])
        output = CpuAttention.apply(query.bfloat16(), key.bfloat16(), value.bfloat16(), torch.zeros(1, 2), 1.0)

    assert output[0, 0, 0, 0].item() == pytest.approx(torch.tensor(1.0).sigmoid().item(), abs=0.005)
