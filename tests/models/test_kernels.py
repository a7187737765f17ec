"""The oneDNN kernels match torch's default kernels."""

import pytest
import torch
from torch.nn import functional

from fiftyone_dualmem.models.kernels import enable_fast_kernels


@pytest.fixture(autouse=True)
def simulate_avx512(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0.3}, {"is_causal": True}, {"attn_mask": torch.eye(450) > 0}, {"attn_mask": None, "dropout_p": 0.0}],
)
def test_attention(options):
    parts = torch.randn(2, 450, 3, 4, 16, generator=torch.manual_seed(0)).permute(2, 0, 3, 1, 4) + 1
    expected = functional.scaled_dot_product_attention(*parts, **options)
    with torch.inference_mode(), enable_fast_kernels():
        actual = functional.scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(24,), (0, 24), (5, 24), (2, 3, 5, 24)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_layer(shape, bias):
    x = torch.randn(*shape[:-1], 48, generator=torch.manual_seed(0))[..., ::2]
    layer = torch.nn.Linear(24, 7, bias=bias)
    with torch.inference_mode():
        expected = layer(x)
        with enable_fast_kernels():
            torch.testing.assert_close(layer(x), expected)
