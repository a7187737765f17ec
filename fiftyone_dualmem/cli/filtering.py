"""The commands that fit, apply and evaluate a filter."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer, echo

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli import options as o
from fiftyone_dualmem.cli.application import print_result
from fiftyone_dualmem.cli.outputs import DECISIONS, FILTER, REPORT, Outputs
from fiftyone_dualmem.core.classes import parse_class_list
from fiftyone_dualmem.core.defaults import PRED_FIELD
from fiftyone_dualmem.core.errors import DualMemError, InvalidArgumentError
from fiftyone_dualmem.filtering.api.options import FitOptions

if TYPE_CHECKING:
    from fiftyone_dualmem.cli.jobs import Importer, Job
    from fiftyone_dualmem.evaluation.reports.report import Report
    from fiftyone_dualmem.filtering.results import ApplyResult
    from fiftyone_dualmem.storage.selection import SampleCollection

commands = Typer()


@commands.command()
@o.expand_option_groups
def run(
    files: o.InputFiles,
    coverage: o.Coverage,
    output: o.OutputOptions,
    annotations: o.OptionalAnnotations = None,
    calibration_list: Annotated[
        Path | None, Option(help="The images to fit on, one per line. Default: 3/4 of the labeled images.")
    ] = None,
    preset: Annotated[str, Option(help="default; paper for DualMem as published; or label-free.")] = FitOptions.preset,
    alpha: Annotated[float, Option(help="The maximum fraction of novel boxes to suppress.")] = FitOptions.alpha,
    confidence: Annotated[float, Option(help="The confidence level of the recall guarantee.")] = FitOptions.confidence,
    critic: Annotated[str | None, Option(help="The model that embeds boxes. Overrides the preset's.")] = None,
    seed: Annotated[int, Option(help="Seeds the split of the images.")] = FitOptions.seed,
    export: o.Export = None,
) -> None:
    """Tag the unknown boxes, fit a filter, apply it, and write a report."""
    from fiftyone_dualmem.cli.jobs import run_job
    from fiftyone_dualmem.filtering.presets import get_preset

    get_preset(preset).make_budget(alpha, confidence)
    names = [FILTER, *DECISIONS, *REPORT, *_list_export_names(export)]
    outputs = _prepare_outputs(output, names, files, annotations, calibration_list, coverage.known_only_list)

    def run_task(job: "Job") -> "Report":
        return dm.run(
            job.samples,
            PRED_FIELD,
            job.gt_field,
            known_classes=coverage.known_classes,
            known_only=_select_known_only_images(job, coverage),
            calibration=job.read_listed_images(calibration_list),
            alpha=alpha,
            confidence=confidence,
            preset=preset,
            critic=critic,
            seed=seed,
            **coverage.prefilter_options,
            **coverage.scene_options,
            **output.embedding_options,
        )

    with run_job(output.dataset, _create_importer(files, annotations, coverage), run_task) as (job, report):
        assert report.filter and report.applied
        report.notes[:0] = job.notes
        with outputs.stage_files() as staging_directory:
            report.filter.save(staging_directory / FILTER)
            report.save(staging_directory)
            exported = _write_boxes(job, report.applied, staging_directory, outputs.directory, export)
        _print_report(report, outputs.directory)
        for export_result in exported:
            print_result(export_result)


@commands.command()
@o.expand_option_groups
def apply(
    filter: Annotated[Path, Option(help="The filter.safetensors of a previous run.")],
    files: o.InputFiles,
    output: o.OutputOptions,
    alpha: o.NewAlpha = None,
    annotations: o.OptionalAnnotations = None,
    export: o.Export = None,
) -> None:
    """Filter new predictions with a saved filter."""
    from fiftyone_dualmem.cli.jobs import run_job

    fitted_filter = dm.load_filter(filter)
    outputs = _prepare_outputs(output, [*DECISIONS, *_list_export_names(export)], files, annotations, filter)
    importer = files.create_importer(
        annotations,
        unknown_label=fitted_filter.prefilter.unknown_label,
        likely_classes=fitted_filter.categories,
        folder_only=True,
    )

    def run_task(job: "Job") -> "ApplyResult":
        job.choose_run(fitted_filter, alpha)
        job.select_predicted_images()
        return dm.apply_filter(
            job.samples, PRED_FIELD, filter=fitted_filter, alpha=alpha, key=job.key, **output.embedding_options
        )

    with run_job(output.dataset, importer, run_task) as (job, applied):
        with outputs.stage_files() as staging_directory:
            exported = _write_boxes(job, applied, staging_directory, outputs.directory, export)
        for result in (applied.embedded, applied, *job.notes):
            print_result(result)
        echo(f"Wrote objects.json, kept.json and boxes.csv to {output.out}.")
        for export_result in exported:
            print_result(export_result)


@commands.command()
@o.expand_option_groups
def evaluate(
    annotations: o.Annotations,
    files: o.InputFiles,
    coverage: o.Coverage,
    output: o.OutputOptions,
    filter: Annotated[Path | None, Option(help="A filter to evaluate. Default: the unfiltered boxes.")] = None,
    alpha: o.NewAlpha = None,
    recalibrate: Annotated[
        bool, Option("--recalibrate", help="Then set the filter's thresholds on these images, and save it in --out.")
    ] = False,
    protocol: o.Protocol = "default",
) -> None:
    """Match the unknown boxes to the ground truth, and evaluate a saved filter on them."""
    from fiftyone_dualmem.cli.jobs import run_job
    from fiftyone_dualmem.evaluation.metrics.protocols import get_protocol

    get_protocol(protocol)
    fitted_filter = dm.load_filter(filter) if filter else None
    if (alpha is not None or recalibrate) and not fitted_filter:
        raise InvalidArgumentError("--alpha and --recalibrate change a filter, so they need --filter.")
    names = [*REPORT, FILTER] if recalibrate else REPORT
    outputs = _prepare_outputs(output, names, files, annotations, filter, coverage.known_only_list)
    prefilter_options = {name: value for name, value in coverage.prefilter_options.items() if value is not None}

    def run_task(job: "Job") -> "Report":
        if fitted_filter:
            job.choose_run(fitted_filter, alpha)
        return dm.run_evaluation(
            job.samples,
            PRED_FIELD,
            known_classes=coverage.known_classes,
            known_only=_select_known_only_images(job, coverage),
            filter=fitted_filter,
            alpha=alpha,
            protocol=protocol,
            key=job.key,
            **prefilter_options,
            **coverage.scene_options,
            **output.embedding_options,
        )

    with run_job(output.dataset, _create_importer(files, annotations, coverage, fitted_filter), run_task) as (
        job,
        report,
    ):
        report.notes[:0] = job.notes
        outcome = _recalibrate_filter(job) if recalibrate else None
        with outputs.stage_files() as staging_directory:
            report.save(staging_directory)
            if outcome:
                dm.get_filter(job.dataset, job.key).save(staging_directory / FILTER)
        print_result(f"\n{report.open_world}")
        _print_report(report, outputs.directory)
        if outcome:
            print_result(f"\n{outcome}")


@commands.command()
def export_filter(
    filter: Annotated[Path, Option(help="The filter.safetensors of a previous run.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory.")],
    alpha: o.NewAlpha = None,
) -> None:
    """Write a filter with its critic as ONNX, to serve it without FiftyOne or torch."""
    fitted_filter = dm.load_filter(filter)
    if alpha is not None:
        fitted_filter = fitted_filter.with_alpha(alpha)
    fitted_filter.export(out)
    echo(f"{fitted_filter.promise}\nWrote {out}. Serve it with fiftyone_dualmem.load_filter({str(out)!r}).")


@commands.command("import")
@o.expand_option_groups
def import_(
    files: o.InputFiles,
    dataset: Annotated[str, Option(metavar="NAME", help="The FiftyOne dataset to create or extend.")],
    annotations: o.OptionalAnnotations = None,
    keep_empty: o.KeepEmpty = False,
) -> None:
    """Import images, predictions and annotations into a FiftyOne dataset."""
    from fiftyone_dualmem.cli.jobs import import_into

    import_into(dataset, files.create_importer(annotations, keep_empty=keep_empty))


def _recalibrate_filter(job: "Job") -> str:
    """Return the result, or the error message: the report is written even if recalibration fails."""
    try:
        return str(dm.recalibrate_filter(job.samples, PRED_FIELD, key=job.key))
    except DualMemError as error:
        return f"The thresholds are unchanged. {error}"


def _list_export_names(formats: list[str] | None) -> list[str]:
    from fiftyone_dualmem.io.export import kept

    for name in formats or []:
        kept.require_format(name)
    return [kept.FORMATS[name] for name in formats or []]


def _prepare_outputs(
    output: o.OutputOptions,
    names: Sequence[str],
    files: o.InputFiles,
    annotations: list[Path] | None,
    *other_inputs: Path | None,
) -> Outputs:
    inputs = [*files.paths, *(annotations or []), output.embeddings, *other_inputs]
    return Outputs.from_directory(output.out, names, [path for path in inputs if path])


def _create_importer(
    files: o.InputFiles, annotations: list[Path] | None, coverage: o.Coverage, fitted_filter: "dm.Filter | None" = None
) -> "Importer":
    return files.create_importer(
        annotations,
        parse_class_list(coverage.known_classes),
        fitted_filter.prefilter.unknown_label if fitted_filter else coverage.unknown_label,
        likely_classes=fitted_filter.categories if fitted_filter else None,
        keep_empty=coverage.keep_empty,
        folder_only=True,
    )


def _select_known_only_images(job: "Job", coverage: o.Coverage) -> "SampleCollection | list[str] | None":
    if coverage.known_only:
        return job.samples
    if coverage.known_only is False:
        return []
    return job.read_listed_images(coverage.known_only_list)


def _write_boxes(
    job: "Job", applied: "ApplyResult", staging_directory: Path, out: Path, formats: list[str] | None
) -> list[object]:
    """Write the decisions and exports to the staging directory. Return the exports' results, with paths in `out`."""
    dm.export_decisions(job.samples, job.imports.done[-1], applied, staging_directory, key=job.key)
    exported: list[object] = []
    for format, name in zip(formats or [], _list_export_names(formats), strict=True):
        result = dm.export_kept(job.samples, PRED_FIELD, staging_directory / name, format=format, key=job.key)
        exported.append(replace(result, path=out / name))
    return exported


def _print_report(report: "Report", out: Path) -> None:
    if report.applied:
        print_result(f"{report.applied.embedded}\n\n{report.decomposition}\n\n{report}\n\n{report.applied}")
    else:
        print_result(f"\n{report.decomposition}\n\n{report.format_table('simple')}")
    echo(f"Report: {out / 'report.html'}")
