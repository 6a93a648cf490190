import re
import shlex
import sys
from pathlib import Path

import pytest

from avalanche_realistic.cli import main
from avalanche_realistic.experiments.recipes import methods, resolve
from avalanche_realistic.experiments.sweep import read_sweep

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_methods_table_is_complete():
    rows = re.findall(r"^\| `(\w+)` \| `(\w+Plugin)`", (ROOT / "docs/methods.md").read_text(), re.M)
    assert dict(rows) == {name: method.plugin for name, method in methods().items()}


def test_the_guide_to_adding_a_method_works_as_written(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    Path("anchor.py").write_text(blocks("adding-a-method.md", "python")[0])
    for line in blocks("adding-a-method.md", "sh")[0].splitlines():
        assert not main(shlex.split(line)[1:])
    assert len(list(Path("runs").glob("*/result.json"))) == 1


def test_the_sample_recipe_and_sweep_are_valid():
    for name, text in zip(("a.yaml", "b.yaml"), blocks("command-line.md", "yaml"), strict=True):
        Path(name).write_text(text)
    assert resolve("a.yaml").optimizer["lr"] == 5e-4
    assert len(read_sweep("b.yaml", Path("out")).runs) == 3 * 2 * 2 * 3
