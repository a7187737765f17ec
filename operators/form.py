"""The form builder. Each `add_*` method adds an input and returns its value, or its default if it has none."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import fiftyone as fo
from fiftyone.operators import ExecutionContext, types

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InvalidArgumentError, MissingPrerequisiteError
from fiftyone_dualmem.storage.selection import SampleCollection

from .messages import format_app_message

if TYPE_CHECKING:
    from fiftyone_dualmem.runs.overview import Overview
    from fiftyone_dualmem.storage.runs import Run


class RunRequirement(Enum):
    """The state that a run needs for a form to list it."""

    ANYTHING = "anything"
    TAGS = "tags"
    FILTER = "filter"
    QUEUE = "a filter or a discovery"

    def is_met_by(self, run: "Run") -> bool:
        if self is RunRequirement.QUEUE:
            return run.can_queue
        if self is RunRequirement.FILTER:
            return run.budget is not None
        return self is RunRequirement.ANYTHING or run.gt_field is not None


def add_message(page: types.Object, name: str, view_type: type[types.View], message: str, **options: Any) -> None:
    """Add a Notice, Warning, Success or Error view. These render their label as Markdown, so punctuation is escaped."""
    page.view(name, view_type(label=re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", format_app_message(message))), **options)


def add_table(outputs: types.Object, name: str, headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    if rows:
        cells_style = {"fontSize": "0.9rem", "px": 1}
        component_props = {
            "table": {"sx": {"minWidth": 0, "& .MuiTableCell-root": cells_style}}
        }  # FiftyOne's is 650 px wide
        table = types.TableView(size="small", componentsProps=component_props)
        for n in range(len(rows[0])):
            table.add_column(f"c{n}", label=headers[n] if headers else " ")
        cells = [{f"c{n}": cell for n, cell in enumerate(row)} for row in rows]
        outputs.list(name, types.Object(), view=table, default=cells)


class Form:
    def __init__(self, ctx: ExecutionContext) -> None:
        self.ctx = ctx
        self.inputs = types.Object()
        self.expanded = True

    @property
    def dataset(self) -> fo.Dataset:
        return self.overview.dataset

    @property
    def overview(self) -> "Overview":
        return dm.overview(self.ctx.dataset)

    def _add_input(
        self, name: str, value_type: types.BaseType, label: str, description: str, default: Any, **options: Any
    ) -> Any:
        """FiftyOne applies defaults only in the App, so this method applies them for calls from Python."""
        if self.expanded:
            self.inputs.define_property(
                name, value_type, label=label, description=description or None, default=default, **options
            )
        value = self.ctx.params.get(name)
        return default if value in (None, "") else value

    def is_cleared(self, name: str) -> bool:
        return name in self.ctx.params and self.ctx.params[name] in (None, "")

    def add_text(
        self, name: str, label: str, description: str, default: str | None = None, required: bool = False
    ) -> Any:
        return self._add_input(name, types.String(), label, description, default, required=required)

    def add_number(
        self, name: str, label: str, description: str, default: float | None, minimum: float, maximum: float | None
    ) -> Any:
        is_integer = isinstance(minimum, int)
        return self._add_input(
            name, types.Number(minimum, maximum, int=is_integer, float=not is_integer), label, description, default
        )

    def add_switch(self, name: str, label: str, description: str = "") -> bool:
        return bool(self._add_input(name, types.Boolean(), label, description, False, view=types.CheckboxView()))

    def add_choice(
        self, name: str, label: str, description: str, options: Sequence[str] | Mapping[str, str], default: Any
    ) -> Any:
        labels = options if isinstance(options, Mapping) else dict(zip(options, options, strict=True))
        view = types.Dropdown(choices=[types.Choice(value, label=text) for value, text in labels.items()])
        return self._add_input(name, types.Enum(list(labels)), label, description, default, view=view)

    def add_autocomplete(
        self, name: str, label: str, description: str, options: Sequence[str], default: Any, many: bool = False
    ) -> Any:
        """Add a free-text input with suggestions. With `many`, its value is a list."""
        view = types.AutocompleteView(choices=[types.Choice(value, label=value) for value in options], multiple=many)
        return self._add_input(
            name, types.List(types.String()) if many else types.String(), label, description, default, view=view
        )

    def add_path(
        self, name: str, label: str, description: str, is_directory: bool = False, required: bool = False
    ) -> Any:
        """Add a path on the FiftyOne server. A call from Python may pass a string."""
        if isinstance(self.ctx.params.get(name), str):
            return self.add_text(name, label, description, required=required)
        view = types.FileExplorerView(
            choose_dir=is_directory, button_label="Choose a directory" if is_directory else "Choose a file"
        )
        selected_file = self._add_input(name, types.File(), label, description, None, view=view, required=required)
        return (selected_file or {}).get("absolute_path") or None

    def start_advanced_section(self) -> None:
        """Hide the following inputs behind a checkbox. Values from Python apply even while they are hidden."""
        self.expanded = self.add_switch("more", "More options")

    def add_target(self, action: str, all_boxes: bool = False) -> SampleCollection:
        """Add the choice of dataset, view or selection. With `all_boxes`, the default target hides no box."""
        full_target = "DATASET_VIEW" if self.ctx.view._is_generated else "DATASET"
        is_partial = all_boxes and (self.ctx.selected_labels or dm.overview(self.ctx.view).hides_boxes)
        self.inputs.view_target(
            self.ctx,
            action_description=action,
            default_target=full_target if is_partial else None,
            allow_selected_labels=True,
            allow_dataset_view=self.ctx.view._is_generated,
        )
        return self.ctx.target_view()

    def add_stored_run(self, requirement: RunRequirement) -> "Run":
        """Add the choice of a stored run that meets `requirement`."""
        eligible_runs = {key: run for key, run in self.overview.runs.items() if requirement.is_met_by(run)}
        if not eligible_runs and requirement is RunRequirement.QUEUE:
            raise MissingPrerequisiteError(
                "There is nothing to queue yet.", hint="Run `discover` or `fit_filter` first."
            )
        if not eligible_runs:
            self.list_fields()
            if requirement is RunRequirement.FILTER:
                raise MissingPrerequisiteError(
                    "There is no filter yet.", hint="Run `fit_filter` or `load_filter` first."
                )
            raise MissingPrerequisiteError("The unknown boxes are not tagged yet.", hint="Run `tag_unknowns` first.")
        key = self.ctx.params.get("key") or (DEFAULT_KEY if DEFAULT_KEY in eligible_runs else next(iter(eligible_runs)))
        if key not in eligible_runs:
            raise InvalidArgumentError(
                f"There is no run {key!r} that this operator can use.", hint=f"Choose {' or '.join(eligible_runs)}."
            )
        if len(eligible_runs) > 1:
            self.add_choice(
                "key", "Run", "", {k: f"{k} (on {run.pred_field})" for k, run in eligible_runs.items()}, key
            )
        return eligible_runs[key]

    def get_default_run(self) -> "Run | None":
        """Return the selected or default run, for an input that precedes the run input."""
        stored_runs = self.overview.runs
        if key := self.ctx.params.get("key"):
            return stored_runs.get(key)
        return stored_runs.get(DEFAULT_KEY) or next(iter(stored_runs.values()), None)

    def list_fields(self) -> list[str]:
        if not (fields := self.overview.detection_fields):
            raise MissingPrerequisiteError("The dataset has no boxes yet.", hint="Run `import_predictions` first.")
        return fields

    def list_promoted_fields(self) -> list[str]:
        if not (fields := self.overview.promoted_fields):
            raise MissingPrerequisiteError("Nothing is promoted yet.", hint="Run `promote` first.")
        return fields

    def add_new_run(self) -> "Run":
        """Add the predictions field and a run key, which defaults to the field's stored run or else an unused key."""
        fields = self.list_fields()
        default_field = next((f for f in fields if "pred" in f.lower()), fields[-1])
        field = self.add_choice(
            "pred_field", "Predictions", "The field with the detector's boxes", fields, default_field
        )
        stored_runs = self.overview.runs
        field_keys = [key for key, run in stored_runs.items() if run.pred_field == field]
        if field_keys:
            default_key = DEFAULT_KEY if DEFAULT_KEY in field_keys else field_keys[0]
        else:
            default_key = self.overview.find_unused_key(DEFAULT_KEY, f"{DEFAULT_KEY}_{field}")
        key = self.add_text(
            "key", "Run key", "Prefix of the attributes. Use another key to store a second filter", default_key
        )
        return self.overview.get_or_create_run(field, key)
