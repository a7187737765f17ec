"""The training loop, built on the `Trainer` of `transformers`: mixed precision, multiple GPUs and checkpoints."""

import math
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch
from torch.optim.lr_scheduler import LambdaLR
from transformers import (
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import ResourceError
from fiftyone_dualmem.core.progress import ProgressCallback
from fiftyone_dualmem.detection.loading import (
    enable_mixed_precision,
    load_weights,
    suppress_transformers_logging,
    wrap_model_loading,
)
from fiftyone_dualmem.detection.undetr.dataset import TrainingDataset, collate_examples
from fiftyone_dualmem.detection.undetr.network import UnDetr, build_network
from fiftyone_dualmem.detectors.recipe import TrainingConfig
from fiftyone_dualmem.models.encoders.loading import choose_device, has_native_bfloat16

_COMPLETE_MARKER = "whole"  # the file that marks a completely written checkpoint
SAVE_SECONDS = (3, 300)  # minimum and maximum interval between checkpoints


@dataclass(frozen=True)
class TrainingJob:
    """A training run, or a pretraining run if the boxes have the column `vectors`."""

    boxes: Boxes
    classes: int
    config: TrainingConfig
    start: Path | None  # pretrained weights
    checkpoints: Path
    devices: int

    @property
    def distillation_dimensions(self) -> int:
        return self.boxes.attrs["vectors"].shape[1] if "vectors" in self.boxes.attrs else 0

    @property
    def steps(self) -> int:
        config = self.config
        steps = config.pretrain_steps if self.distillation_dimensions else config.steps
        if steps:
            return steps
        epochs = config.pretrain_epochs if self.distillation_dimensions else config.epochs
        image_count = len(np.unique(self.boxes.image_index))
        return math.ceil(epochs * image_count / (config.batch_size * self.devices))

    def run_training(self, output_directory: Path, on_progress: ProgressCallback) -> None:
        """Resume from the last complete checkpoint, and save the network in `output_directory`."""
        for directory in self.checkpoints.glob("checkpoint-*"):
            if not (directory / _COMPLETE_MARKER).exists():
                shutil.rmtree(directory)
        if self.devices == 1:
            return self._run_worker(output_directory, on_progress)
        launch = LaunchConfig(1, 1, self.devices, rdzv_backend="c10d", rdzv_endpoint="localhost:0", max_restarts=0)
        launch.local_addr = "127.0.0.1"
        launch.run_id = self.checkpoints.name
        main = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:  # with the user's script as `__main__`, each new process would run it again
            elastic_launch(launch, self._run_worker)(output_directory, None)
        except ChildFailedError as error:
            cause = error.get_first_failure()[1].message
            cause = cause["message"] if isinstance(cause, dict) else cause
            raise ResourceError(f"A training process failed ({cause}).", hint="Run it again to resume.") from error
        finally:
            sys.modules["__main__"] = main

    def _run_worker(self, output_directory: Path, on_progress: ProgressCallback | None) -> None:
        config = self.config
        device, dtype = choose_device()
        steps = self.steps
        set_seed(config.seed)
        with wrap_model_loading(self.start or config.backbone):
            start = load_weights(UnDetr, self.start) if self.start else None
            network = build_network(config, self.classes, self.distillation_dimensions, start)
        is_mixed = device.startswith("cuda") and dtype != torch.float32
        has_bfloat16 = is_mixed and has_native_bfloat16(device)
        if not is_mixed:
            enable_mixed_precision(network.model.backbone.model)
        arguments = TrainingArguments(
            self.checkpoints,
            max_steps=steps,
            per_device_train_batch_size=config.batch_size,
            max_grad_norm=0.1,
            seed=config.seed,
            use_cpu=device == "cpu",
            bf16=has_bfloat16,
            fp16=is_mixed and not has_bfloat16,
            dataloader_num_workers=4 if device.startswith("cuda") else 0,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            ddp_backend="gloo" if self.devices > 1 and device == "cpu" else None,
            ddp_find_unused_parameters=True,
            save_strategy="no",
            save_total_limit=2,
            logging_steps=50,
            disable_tqdm=on_progress is not None,
            report_to="none",
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # else one process would split the targets among all the GPUs
        examples = TrainingDataset(self.boxes, config, steps * config.batch_size * self.devices)
        callback = _CheckpointCallback("Pretraining" if self.distillation_dimensions else "Training", on_progress)
        optimizers = _build_optimizers(network, config, steps)
        trainer = Trainer(network, arguments, collate_examples, examples, callbacks=[callback], optimizers=optimizers)
        trainer.remove_callback(PrinterCallback)
        with suppress_transformers_logging():
            trainer.train(resume_from_checkpoint=any(self.checkpoints.glob("checkpoint-*")))
            if trainer.is_world_process_zero():
                network.save_pretrained(output_directory)
                shutil.copymode(
                    output_directory / "config.json", output_directory / "model.safetensors"
                )  # safetensors writes with mode 600


def _build_optimizers(network: UnDetr, config: TrainingConfig, steps: int) -> tuple[torch.optim.Optimizer, LambdaLR]:
    """Return AdamW, with a tenfold decay after 4/7 and 6/7 of the steps: the paper's epochs 40 and 60 of 70."""
    backbone = set(network.model.backbone.parameters())
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter not in backbone], "lr": config.learning_rate},
        {"params": [parameter for parameter in trained if parameter in backbone], "lr": config.backbone_rate},
    ]

    def compute_decay(step: int) -> float:
        decay_count = sum(step > steps * sevenths / 7 for sevenths in (4, 6))
        return 0.1**decay_count

    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4)
    return optimizer, LambdaLR(optimizer, compute_decay)


class _CheckpointCallback(TrainerCallback):
    """Reports progress, and requests a checkpoint soon after the start and then at increasing intervals."""

    def __init__(self, stage: str, on_progress: ProgressCallback | None) -> None:
        self.stage = stage
        self.on_progress = on_progress
        self.started = time.monotonic()
        self.next_save_time = self.started + SAVE_SECONDS[0]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        is_due = torch.tensor([time.monotonic() > self.next_save_time], dtype=torch.uint8, device=args.device)
        if args.world_size > 1:  # all must save at the same step
            torch.distributed.broadcast(is_due, 0)
        control.should_save = bool(is_due)
        if self.on_progress:
            self.on_progress(self.stage, state.global_step, state.max_steps, "steps")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.world_size > 1:
            torch.distributed.barrier()
        (Path(args.output_dir) / f"checkpoint-{state.global_step}" / _COMPLETE_MARKER).touch()
        now = time.monotonic()
        self.next_save_time = now + min(max((now - self.started) / 10, SAVE_SECONDS[0]), SAVE_SECONDS[1])
