"""Check a method for leaks, rereading and hidden state."""

from avalanche_realistic.cli.printing import show
from avalanche_realistic.cli.run import add_arguments
from avalanche_realistic.experiments import recipes

__all__ = ["add_arguments", "main"]


def main(recipe: str | None = None, **given: object) -> int:
    """Print each check's verdict. Unless data or a recipe is given, a few digits keep it short."""
    if recipe is None and "data" not in given:
        given = {"data": ["digits"], "per_class": (10, 4), "experiences": 3, **given}
    settings = recipes.resolve(recipe, **given)
    from avalanche_realistic.experiments.assemble import audit_method

    findings = audit_method(settings)
    allowed = [] if settings.online else ["single pass"]
    verdicts = [
        "pass" if f.passed else "multi-pass" if f.check in allowed else "FAIL" for f in findings
    ]
    rows = ((f.check, verdict, f.evidence) for f, verdict in zip(findings, verdicts, strict=True))
    show(("Check", "Result", "Evidence"), rows)
    return int("FAIL" in verdicts)
