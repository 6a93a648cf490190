"""The report as one HTML file that needs no other."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from avalanche_realistic.experiments.report.tables import Table


def render(
    sections: dict[str, list[Table]],
    figures: dict[str, dict[str, Path]],
    warnings: list[str],
    problems: list[str],
) -> str:
    """Fill in the page's template.

    :param figures: Under each section's heading, each figure's caption with its PNG.
    """
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda path: b64encode(path.read_bytes()).decode()
    return environment.get_template("page.html").render(
        sections=sections, figures=figures, warnings=warnings, problems=problems
    )
