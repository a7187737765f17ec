import fiftyone_dualmem as dm
from fiftyone_dualmem.core.errors import MissingPrerequisiteError
from fiftyone_dualmem.core.progress import Progress

from .base import FormOperator, Task
from .form import Form, RunRequirement


class Operator(FormOperator):
    title = "Index embeddings"
    purpose = "Index the embeddings for FiftyOne's Embeddings panel and similarity search, without recomputing them."
    icon = "hub"

    def build_form(self, form: Form) -> Task:
        run = form.add_stored_run(RunRequirement.ANYTHING)
        if not (names := [critic.name for critic in run.critics]):
            raise MissingPrerequisiteError("The boxes have no embeddings yet.", hint="Run `compute_embeddings` first.")
        samples = form.add_target("Index")
        critic = form.add_choice("critic", "Embeddings", "", names, names[-1])

        def run_task(progress: Progress) -> str:
            similarity, layout = dm.index_embeddings(
                samples, run.pred_field, critic=critic, key=run.key, progress=progress
            )
            return f"Choose {layout} in the Embeddings panel, or sort patches by similarity with {similarity}."

        return run_task
