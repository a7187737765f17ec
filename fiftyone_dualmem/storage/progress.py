"""FiftyOne progress bars."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fiftyone.core.utils import ProgressBar

from fiftyone_dualmem.core.progress import Progress, ProgressCallback


@contextmanager
def report_stage_progress(progress: Progress) -> Iterator[ProgressCallback]:
    """Yield a callback that shows one progress bar for each stage."""
    with ExitStack() as stack:
        bars: dict[str, ProgressBar] = {}

        def on_progress(stage: str, completed: int, total: int, unit: str = "images") -> None:
            if stage not in bars:
                stack.close()
                bars[stage] = stack.enter_context(create_progress_bar(stage, total, progress, unit))
            bars[stage].set_iteration(completed)

        yield on_progress


def create_progress_bar(stage: str, total: int, progress: Progress, unit: str = "boxes") -> ProgressBar:
    """Return a progress bar with a time estimate. A `progress` callback can read the stage name from `bar.stage`."""
    bar = ProgressBar(total=total, progress=progress, iters_str=unit, start_msg=stage)
    bar.stage = stage
    return bar
