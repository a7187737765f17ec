"""Loading the models of `transformers`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.models.encoders.loading import choose_device, translate_model_errors


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Suppress the warnings and progress bars of `transformers`."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def wrap_model_loading(name: str | Path) -> Iterator[None]:
    with suppress_transformers_logging(), translate_model_errors(str(name)):
        yield


def load_weights(model_class: Any, name: str | Path, **options: Any) -> Any:
    network, report = model_class.from_pretrained(name, output_loading_info=True, dtype=torch.float32, **options)
    if report["missing_keys"]:
        raise InvalidFileError(
            f"{name} is missing weights, such as {min(report['missing_keys'])}.", hint="Pass a trained detector."
        )
    return network


def enable_mixed_precision(backbone: nn.Module) -> None:
    """Autocast the backbone, which dominates the time. The rest is float32: half precision shifts boxes by pixels."""
    device, dtype = choose_device()
    if dtype != torch.float32:
        backbone.forward = convert_outputs_to_fp32(torch.autocast(torch.device(device).type, dtype)(backbone.forward))
    backbone.to(memory_format=torch.channels_last)
    for module in backbone.modules():
        if type(module).__name__.endswith("FrozenBatchNorm2d"):  # its unfused arithmetic takes half of the time
            module.forward = partial(_apply_batch_norm, module)


def _apply_batch_norm(frozen: Any, values: Tensor) -> Tensor:
    return torch.nn.functional.batch_norm(values, frozen.running_mean, frozen.running_var, frozen.weight, frozen.bias)
