"""The commands for installation and the demo."""

from importlib.util import find_spec
from inspect import unwrap
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer, echo

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli import filtering
from fiftyone_dualmem.cli.application import print_result
from fiftyone_dualmem.cli.options import Coverage, InputFiles, OutputOptions
from fiftyone_dualmem.core.defaults import GT_FIELD, PRED_FIELD

commands = Typer()
_DISCOVERY_IMAGE_COUNT = 10


@commands.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")] = Path("dualmem-demo"),
    app: Annotated[bool, Option("--app", help="Then open the result in the FiftyOne App, with the plugin.")] = False,
) -> None:
    """Fit a filter and discover objects, with the real models on generated images."""
    from fiftyone_dualmem.demo import KNOWN_CLASSES, NOTICE, generate

    echo(NOTICE)
    scenes = generate(out / "input")
    name = None
    if app:
        from fiftyone_dualmem import plugin

        echo(plugin.install_plugin(unless_present=True))
        name = plugin.find_unused_name("dualmem-demo")
    try:
        unwrap(filtering.run)(
            InputFiles(images=scenes.images, predictions=scenes.predictions),
            Coverage(known_classes=",".join(KNOWN_CLASSES)),
            OutputOptions(out=out, dataset=name),
            [scenes.annotations],
        )
        _show_discovery(scenes.images, scenes.annotations, out / "discovery")
        if name:
            plugin.open_app(name)
    finally:
        if name:
            echo(plugin.discard_unless_reviewed(name))


def _show_discovery(images: Path, annotations: Path, out: Path) -> None:
    """Run `discover` on the first images, with the ground truth of the known classes only."""
    import fiftyone as fo

    from fiftyone_dualmem.demo import KNOWN_CLASSES

    if not find_spec("transformers"):
        return echo('To see `discover` too, install the extra: pip install ".[detect]"')
    dataset = fo.Dataset()
    dm.import_files(dataset, images, annotations=annotations, progress=False)
    is_known = fo.ViewField("label").is_in(KNOWN_CLASSES)
    dataset.filter_labels(GT_FIELD, is_known, only_matches=False).save()
    print_result(f"\n{dm.discover(dataset[:_DISCOVERY_IMAGE_COUNT], gt_field=GT_FIELD, cache=True)}")
    dm.build_queue(dataset, PRED_FIELD, size=2 * _DISCOVERY_IMAGE_COUNT)
    print_result(dm.export_queue(dataset, PRED_FIELD, out))
    echo(f"What was discovered: {out / 'queue.html'}")
    dataset.delete()


@commands.command()
def install_plugin() -> None:
    """Install the operators and panels in the FiftyOne App."""
    from fiftyone_dualmem import plugin

    echo(plugin.install_plugin())


@commands.command()
def recorder(out: Annotated[Path, Option(metavar="DIR", help="The detector's repository.")] = Path()) -> None:
    """Write dualmem_recorder.py, which records a detector's predictions during its own evaluation."""
    from importlib.resources import files

    from fiftyone_dualmem.io.files import write_file

    write_file(out / "dualmem_recorder.py", (files("fiftyone_dualmem.detection") / "recorder.py").read_bytes())
    echo(f"Wrote {out / 'dualmem_recorder.py'}. Its docstrings, and docs/detectors.md, say where to call it.")


@commands.command()
def doctor(
    install_mongodb: Annotated[
        bool,
        Option("--install-mongodb", help="Only install MongoDB from conda-forge, if FiftyOne has none."),
    ] = False,
) -> None:
    """Check the installation, and print a fix for each problem."""
    from fiftyone_dualmem import doctor as checks

    if install_mongodb:
        return echo(checks.install_mongodb())
    is_healthy = True
    for name, is_ok, message in checks.run_checks():
        echo(f"{'ok' if is_ok else 'PROBLEM':8}{name:10}{message}")
        is_healthy &= is_ok
    if not is_healthy:
        raise Exit(1)
