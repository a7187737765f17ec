"""The HTML pages. All text is escaped unless a template says otherwise."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.evaluation.reports.figures.style import COLORS


def render(template: str, **values: object) -> str:
    from plotly.offline import get_plotlyjs

    environment = Environment(loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(plotly=get_plotlyjs(), tags=TAGS, colors=COLORS, **values)
