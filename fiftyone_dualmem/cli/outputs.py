"""A job's output directory. It never mixes the files of two jobs, and never overwrites an input."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fiftyone_dualmem.core.errors import ConflictError, DualMemError, format_names
from fiftyone_dualmem.io import files

FILTER = "filter.safetensors"
DECISIONS = ("boxes.csv", "kept.json", "objects.json")
REPORT = ("report.json", "report.html")
_EXPORTS = ("results.json", "voc")
_MIN_SCORE_OVERLAP = 0.99  # fraction of an export's scores that kept.json must contain


@dataclass(frozen=True)
class Outputs:
    directory: Path
    names: Sequence[str]
    outdated: Sequence[Path]  # a previous job's exports, deleted when its other files are replaced

    @classmethod
    def from_directory(cls, directory: Path, names: Sequence[str], inputs: Sequence[Path]) -> "Outputs":
        """Validate and create the output directory for the files `names`, before the job runs."""
        directory = directory.expanduser()
        files.require_no_input([directory / name for name in names], inputs)
        resolved_inputs = [path.expanduser().resolve() for path in inputs]

        def is_existing_output(name: str) -> bool:
            path = (directory / name).resolve()
            return path.exists() and not any(input_path.is_relative_to(path) for input_path in resolved_inputs)

        conflicts = [name for name in (*DECISIONS, *REPORT, FILTER) if is_existing_output(name) and name not in names]
        conflicts += [name for name in names if name not in _EXPORTS and (directory / name).is_dir()]
        outdated = []
        for name in _EXPORTS:
            if is_existing_output(name) and _is_previous_export(directory / name):
                outdated.append(directory / name)
            elif name in names and (directory / name).exists():
                conflicts.append(name)
        if conflicts:
            raise ConflictError(
                f"{directory} contains {format_names(conflicts)} from another job, which this job would overwrite "
                "or mix with its own files.",
                hint="Choose another --out.",
            )
        files.make_directory(directory)
        return cls(directory, names, outdated)

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a hidden staging directory. Its files move to `directory` once all of them are written."""
        staging_directory = self.directory / f".{uuid.uuid4().hex[:8]}.partial"
        try:
            files.make_directory(staging_directory)
            try:
                yield staging_directory
            except DualMemError as error:
                cause = error.cause.replace(str(staging_directory), str(self.directory))
                raise type(error)(cause, error.hint.text) from None
            with files.translate_write_errors(self.directory):
                self._publish_files(staging_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _publish_files(self, staging_directory: Path) -> None:
        """Replace all output files or none. Windows cannot rename a file that is open, for example in Excel.

        The backup directory is outside `staging_directory`, so that it survives a failed rollback.
        """
        names = [name for name in self.names if (staging_directory / name).exists()]
        previous_paths = dict.fromkeys([*self.outdated, *(self.directory / name for name in names)])
        backup_directory = staging_directory.with_suffix(".backup")
        backup_directory.mkdir()
        renames = [(path, backup_directory / path.name) for path in previous_paths if os.path.lexists(path)]
        renames += [(staging_directory / name, self.directory / name) for name in names]
        with ExitStack() as rollback:
            rollback.callback(backup_directory.rmdir)
            for source, destination in renames:
                with files.translate_write_errors(self.directory / destination.name):
                    source.replace(destination)
                rollback.callback(destination.replace, source)
            rollback.pop_all()
        shutil.rmtree(backup_directory, ignore_errors=True)


def _is_previous_export(path: Path) -> bool:
    """Return whether `path` was exported from the kept.json in the same directory, by comparing their scores."""
    try:
        content = files.read_json(path.with_name("kept.json"))
        kept_scores = {
            record.get("score") for record in (content["annotations"] if isinstance(content, dict) else content)
        }
        if path.is_file():
            records = files.read_json(path)
            if not all("category_name" in record for record in records):
                return False
            exported_scores = {record.get("score") for record in records}
        elif all(file.suffix == ".txt" for file in path.iterdir()):
            exported_scores = {float(line.split()[-5]) for file in path.iterdir() for line in files.read_lines(file)}
        else:
            return False
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return len(exported_scores & kept_scores) >= _MIN_SCORE_OVERLAP * len(exported_scores)
