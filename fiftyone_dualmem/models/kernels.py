"""Faster matrix multiplication for inference on x86 CPUs.

Torch dispatches float32 matrix products, and all products inside attention, to MKL, which runs at half speed on AMD
CPUs. Torch also ships oneDNN, which uses their AVX-512. Without AVX-512, or with AMX, torch's default kernels are
faster and are kept.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MIN_TOKEN_COUNT = 400  # sequence length from which a separate call for each head pays off


def enable_fast_kernels() -> AbstractContextManager[object]:
    """Return a context that dispatches CPU inference to oneDNN where that is faster. GPU tensors are unaffected."""
    has_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_faster = torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_amx_tile_supported()
    return _OneDnnMode() if has_libraries and is_faster else nullcontext()


class _OneDnnMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if (
            function is functional.linear
            and not options
            and _is_supported_tensor(args[0])
            and args[0].dtype == torch.float32
        ):
            return _apply_linear(*args)
        if function is functional.scaled_dot_product_attention and _is_supported_attention(args, options):
            return _compute_attention(args[0], args[1], args[2], options.get("scale"))
        return function(*args, **options)


def _is_supported_tensor(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu and tensor.dim() > 1 and tensor.numel() and not torch.is_autocast_enabled("cpu"))


def _is_supported_attention(args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Return whether the call is self-attention over a long sequence, without a mask or dropout."""
    other_options = [value for name, value in options.items() if name != "scale"]
    if len(args) != 3 or any(torch.is_tensor(value) or value for value in other_options):
        return False
    query, key, value = args
    return (
        _is_supported_tensor(query) and query.shape == key.shape == value.shape and query.shape[-2] >= _MIN_TOKEN_COUNT
    )


def _apply_linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weights.contiguous(), bias, "none", [], "")


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Compute attention one head at a time, so that its weights stay in the CPU cache."""
    scaled = query * (scale or query.shape[-1] ** -0.5)
    centered_key = key - key.mean(-2, keepdim=True)  # same softmax from smaller logits, with less bfloat16 rounding
    heads = zip(*(part.flatten(0, -3) for part in (scaled, centered_key, value)), strict=True)
    head_outputs = [
        _apply_linear(_apply_linear(queries, keys).softmax(-1), values.T) for queries, keys, values in heads
    ]
    return torch.stack(head_outputs).view(query.shape)
