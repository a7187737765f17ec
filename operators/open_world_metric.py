"""The open-world detection metrics, for `evaluate_detections(custom_metrics=...)`."""

import fiftyone as fo
import fiftyone.operators as foo
from fiftyone.operators import ExecutionContext, types

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.evaluation.reports.open_world import METRIC_LABELS
from fiftyone_dualmem.storage.selection import SampleCollection

from .evaluate_filter import add_protocol_input
from .form import Form


class Operator(foo.EvaluationMetric):
    @property
    def config(self) -> foo.EvaluationMetricConfig:
        return foo.EvaluationMetricConfig(
            name="open_world_metric",
            label="DualMem: Open-world metrics",
            description="Known mAP, U-Recall, WI, A-OSE and related metrics, raw and filtered.",
            eval_types=["detection"],
            unlisted=True,
        )

    def resolve_input(self, ctx: ExecutionContext) -> types.Property:
        form = Form(ctx)
        add_protocol_input(form)
        form.add_text("key", "Run key", "Needed only if several runs have these predictions and this ground truth")
        return types.Property(form.inputs)

    def compute(
        self, samples: SampleCollection, results: fo.DetectionResults, protocol: str = "default", key: str | None = None
    ) -> None:
        """Write each metric to `results.custom_metrics`: FiftyOne would store only one returned value."""
        fields = results.config.pred_field, results.config.gt_field
        keys = [run.key for run in dm.list_runs(samples).runs if (run.pred_field, run.gt_field) == fields]
        key = key or (keys[0] if len(keys) == 1 else DEFAULT_KEY)
        if key not in keys:
            hint = f"Set `key` to one of: {', '.join(keys)}." if keys else "Run `tag_unknowns` first."
            raise InvalidArgumentError(f"No run {key!r} matches {fields[0]!r} against {fields[1]!r}.", hint=hint)
        metrics = dm.evaluate_open_world(samples, fields[0], protocol=protocol, key=key, progress=False)
        other_metrics = {
            uri: entry for uri, entry in (results.custom_metrics or {}).items() if not uri.startswith(self.uri)
        }
        results.custom_metrics = other_metrics | {
            f"{self.uri}/{name}{suffix}": {
                "key": name + suffix,
                "value": values[name],
                "label": f"{label.replace(' *', ', by no published code')}: {stream}, {protocol} protocol",
                "lower_is_better": name in ("wi", "a_ose"),
            }
            for name, label in METRIC_LABELS.items()
            for stream, suffix, values in (("raw", "", metrics.raw), ("filtered", "_filtered", metrics.filtered))
            if values[name] is not None
        }
