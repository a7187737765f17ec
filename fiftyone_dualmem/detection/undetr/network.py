"""UN-DETR: the two-stage Deformable DETR of `transformers`, with an instance presence score (IPS).

`transformers` selects queries by logit 0 of the encoder's class head. So row 0 of every class head is not a class,
and the encoder's row 0 is its IPS predictor, which implements the paper's unbiased query selection.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, TimmBackboneConfig

from fiftyone_dualmem.detection.undetr.loss import Stage, Target, compute_total_loss
from fiftyone_dualmem.detectors.recipe import TrainingConfig

_PRIOR_LOGIT = math.log(0.01 / 0.99)  # initial class bias for focal loss


class UnDetr(DeformableDetrForObjectDetection):
    _tied_weights_keys: ClassVar[dict[str, str]] = {}  # each layer has a separate box refinement head
    training_config: TrainingConfig  # set only for training

    def __init__(self, config: DeformableDetrConfig) -> None:
        super().__init__(config)
        self.ips = nn.ModuleList(nn.Linear(config.d_model, 1) for _ in range(config.decoder_layers))
        if config.imitated:  # the distillation dimensions; `imitated` and `imitation` are keys in saved models
            self.imitation = nn.Sequential(
                nn.Linear(config.d_model, config.d_model),
                nn.ReLU(),
                nn.Linear(config.d_model, config.imitated),
            )
        # The base class exposes every layer's predictions only to its loss function.
        self.loss_function = _get_layer_outputs
        self.post_init()

    def save_pretrained(self, *arguments: Any, **options: Any) -> None:
        """Save under the current parameter names. `Trainer` silently skips the default legacy names when it resumes."""
        super().save_pretrained(*arguments, **options, save_original_format=False)

    def forward(self, pixel_values: Tensor, pixel_mask: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        stages = self.compute_stages(pixel_values, pixel_mask)
        distilled = self.imitation(stages[-1].queries).float() if self.config.imitated else None
        with torch.autocast(pixel_values.device.type, enabled=False):
            return {"loss": compute_total_loss(stages, targets, self.training_config, distilled)}

    def compute_stages(self, pixel_values: Tensor, pixel_mask: Tensor | None = None) -> list[Stage]:
        """Return the encoder's predictions, followed by each decoder layer's."""
        invalid_masks: list[Tensor] = []

        def suppress_invalid_tokens(_module: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
            """Exclude padding and border tokens, which the encoder zeroes and no loss supervises, from selection."""
            return logits.masked_fill(invalid_masks[0][..., None], -1e4)

        with (
            self.model.enc_output.register_forward_pre_hook(
                lambda _, inputs: invalid_masks.append(~inputs[0].any(dim=-1))
            ),
            self.model.decoder.class_embed[-1].register_forward_hook(suppress_invalid_tokens),
        ):
            outputs = super().forward(pixel_values, pixel_mask, labels=[])
        encoder_logits = outputs.enc_outputs_class.float()
        logits, boxes = outputs.auxiliary_outputs
        stages = [
            Stage(encoder_logits[..., 1:], outputs.enc_outputs_coord_logits.float().sigmoid(), encoder_logits[..., 0])
        ]
        for n, queries in enumerate(outputs.intermediate_hidden_states.unbind(1)):
            presence = self.ips[n](queries)[..., 0].float()
            stages.append(Stage(logits[n, ..., 1:].float(), boxes[n].float(), presence, queries))
        return stages


def _get_layer_outputs(*arguments: Any, **_: Any) -> tuple[None, None, tuple[Any, ...]]:
    return None, None, arguments[-2:]


def build_network(
    training_config: TrainingConfig, classes: int, distillation_dimensions: int = 0, start: UnDetr | None = None
) -> UnDetr:
    """Return a network to train. `distillation_dimensions` is the size of the embeddings distilled in pretraining.

    It starts from the backbone's published weights, or from all weights of `start` except the class and IPS heads.
    """
    import timm

    config = DeformableDetrConfig(
        backbone_config=TimmBackboneConfig(backbone=training_config.backbone, out_indices=list(training_config.stages)),
        num_labels=classes + 1,
        imitated=distillation_dimensions,
        two_stage=True,
        with_box_refine=True,
        num_feature_levels=training_config.levels,
        num_queries=training_config.queries,
        two_stage_num_proposals=training_config.queries,
        d_model=training_config.width,
        dropout=training_config.dropout,
        encoder_layers=training_config.encoder_layers,
        decoder_layers=training_config.decoder_layers,
        encoder_attention_heads=training_config.heads,
        decoder_attention_heads=training_config.heads,
        encoder_n_points=training_config.points,
        decoder_n_points=training_config.points,
        encoder_ffn_dim=4 * training_config.width,
        decoder_ffn_dim=4 * training_config.width,
    )
    network = UnDetr(config)
    network.training_config = training_config
    with torch.no_grad():
        for name, module in network.named_modules():  # Deformable DETR's initialization, which `transformers` omits
            if isinstance(module, nn.Linear) and not name.endswith(("sampling_offsets", "attention_weights")):
                nn.init.xavier_uniform_(module.weight)
        for head in network.class_embed:
            head.bias.fill_(_PRIOR_LOGIT)
        for head in (*(mlp.layers[-1] for mlp in network.bbox_embed), *network.ips):
            head.weight.zero_()
        if training_config.unbiased:
            network.class_embed[-1].weight[0] *= 0.01
            network.class_embed[-1].bias[0] = 0
        if start is None:
            published = timm.create_model(training_config.backbone, pretrained=True).state_dict()
            backbone = network.model.backbone.model
            backbone.load_state_dict({name: published[name] for name in backbone.state_dict()})
        else:
            pretrained = start.state_dict()
            for name, values in network.state_dict().items():
                if "class_embed" not in name and not name.startswith("ips."):
                    values.copy_(pretrained[name])
    # Deformable DETR freezes a ResNet's stem and first stage.
    for name, values in network.model.backbone.model.named_parameters():
        values.requires_grad_(training_config.backbone_rate > 0 and not name.startswith(("conv1", "layer1")))
    return network
