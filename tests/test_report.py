import csv
import json
import shutil
from copy import deepcopy
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import result

from avalanche_realistic.cli import main
from avalanche_realistic.experiments import identity, recipes
from avalanche_realistic.experiments.report import comparisons, figures, latex, tables
from avalanche_realistic.experiments.report.groups import collect
from avalanche_realistic.experiments.settings import Settings

HOSTILE = r"=1+1 <script>x</script> $\bad{$ a_b|50% & é"


@pytest.fixture
def add(command):
    """Writes variations of one real result."""
    assert main([*command, *"--method ncm --out real".split()]) == 0

    def write(settings=None, run=None, **changes):
        content = deepcopy(result("real")) | changes
        content["settings"] |= settings or {}
        content["identity"]["settings"] = identity.deciding(Settings(**content["settings"]))
        content["identity"] |= run or {}
        folder = Path("runs", str(len(list(Path("runs").glob("*")))))
        folder.mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(content))

    return write


def test_a_covariance_that_a_budget_has_cut_is_named(add):
    for budget, form in enumerate(("diagonal", 3, "full"), 1):
        add({"memory_budget": budget}, sized={"covariance": form})
    names = {group.name for group in collect(Path("runs")).studies[0].groups}
    assert names == {
        "ncm (1 MB, diagonal covariance)",
        "ncm (2 MB, rank-3 covariance)",
        "ncm (3 MB)",
    }


def test_only_seeds_are_averaged(add):
    for seed, accuracy in enumerate((0.5, 0.6, 0.7)):
        add({"seed": seed, "device": f"cuda:{seed}"}, last_accuracy=accuracy)
    add({"seed": 0}, last_accuracy=0.0)
    add({"epochs": 2}, last_accuracy=0.2, leaks=["batch_voting"])
    add({"per_class": [3, 1]}, {"data": "fewer images"})
    add(run={"data": "other images"})
    studies, problems, _ = collect(Path("runs"))
    assert [len(study.groups) for study in studies] == [2, 1, 1] and "repeats" in problems[0]
    first, second = map(tables.row, studies[0].groups)
    assert (first["Method"], first["Seeds"], first["Last %"]) == (
        "ncm (epochs=1)",
        "3",
        "60.0 ± 10.0",
    )
    assert (second["Last %"], second["Marks"]) == ("20.0", "leak: batch_voting")
    assert tables.row(studies[1].groups[0])["Marks"] == "subsampled"


def test_runs_of_different_versions_are_never_averaged(add):
    for seed, version in enumerate(("0.1.0", "0.2.0")):
        add({"seed": seed}, {"version": version})
    names = [group.name for group in collect(Path("runs"))[0][0].groups]
    assert names == ['ncm (version="0.1.0")', 'ncm (version="0.2.0")']


def test_published_figures_need_the_published_protocol(add):
    def matches(recipe, **given):
        return recipes.resolve(recipe, **given).published["matches"]

    assert matches("ranpac_cifar100", seed=3, device="cpu")
    assert not matches("ranpac_cifar100", per_class="5,5") and not matches("rapf_imagenet_r")
    assert matches("gpm_cifar100", options={"batch_statistics": True}) and not matches(
        "gpm_cifar100"
    )
    for seed in (True, False):
        add({"epochs": 1 + seed, "published": {"last_accuracy": 0.922, "matches": seed}})
    assert [tables.row(g)["Published %"] for g in collect(Path("runs"))[0][0].groups] == [
        "92.20 last",
        "",
    ]


def test_the_report_is_whole_and_users_text_stays_text(add):
    for setting in ("cross_domain", "category_randomized"):
        add({"label": HOSTILE, "setting": setting})
        add({"setting": setting}, memory={"total_bytes": 0})
    Path("runs/0/broken").mkdir()
    Path("runs/0/broken/result.json").write_text("{")
    assert main(["report", "runs"]) == 0
    out = Path("runs/report")

    class Page(HTMLParser):
        tags, text = [], []

        def handle_starttag(self, tag, attributes):
            self.tags.append((tag, dict(attributes)))

        handle_data = text.append

    Page().feed((out / "index.html").read_text(encoding="utf-8"))
    sources = [attributes["src"] for tag, attributes in Page.tags if tag == "img"]
    assert len(sources) == len(list(out.glob("study*.pdf"))) == 6
    assert all(source.startswith("data:") for source in sources)
    assert HOSTILE in Page.text and "script" not in dict(Page.tags)
    assert (out / "tables.pdf").exists() == bool(shutil.which("pdflatex"))
    assert any("broken cannot be read" in text for text in Page.text)
    with (out / "results.csv").open(encoding="utf-8", newline="") as file:
        assert f"'{HOSTILE}" in [row["Method"] for row in csv.DictReader(file)]
    assert r"\$\textbackslash{}bad\{\$ a\_b\textbar{}50\% \& é" in (out / "results.tex").read_text(
        "utf-8"
    )
    assert r"\<script\>x\</script\> \$\\bad{\$ a\_b\|50%" in (out / "results.md").read_text("utf-8")


def test_an_empty_folder_is_named(capsys):
    assert main(["report", "nothing"]) == 2
    assert "no finished run in or below nothing" in capsys.readouterr().err


def test_small_figures_are_not_rounded_to_zero(add):
    compute = {"training_flops": 1.23e9, "inference_flops": 2.346e9}
    add(compute=compute, forgetting=-1e-9)
    cells = tables.row(collect(Path("runs"))[0][0].groups[0])
    titles = "Training TFLOP", "GFLOP per image", "Forgetting %"
    assert [cells[title] for title in titles] == ["0.0012", "2.35", "0.0"]


def test_other_weights_or_code_are_not_another_seed(add):
    for seed, run in enumerate(({"weights": "a" * 32}, {"weights": "b" * 32})):
        add({"seed": seed}, run)
    for seed, run in enumerate(({"code": "c" * 32}, {"code": "d" * 32})):
        add({"seed": seed, "label": "mine"}, run)
    assert [group.name for group in collect(Path("runs")).studies[0].groups] == [
        *('ncm (weights="aaaaaaaa")', 'ncm (weights="bbbbbbbb")'),
        *('mine (code="cccccccc")', 'mine (code="dddddddd")'),
    ]


def test_paired_differences_match_a_hand_calculation(add):
    # The gaps are 1, 2 and 3 points: their mean is 2, and 4.303 x 1 / sqrt(3) is 2.48.
    for seed, (base, other) in enumerate([(0.5, 0.51), (0.7, 0.72), (0.6, 0.63), (0.1, None)]):
        add({"seed": seed}, last_accuracy=base)
        if other:
            add({"seed": seed, "label": "mine"}, last_accuracy=other)
    (_, table), *_ = tables.sections(collect(Path("runs")), "ncm").values()
    (row,) = table.rows
    assert (row["Pairs"], row["Δ Last"], row["Last, 95% interval"]) == ("3", "+2.0", "-0.5 to +4.5")
    assert comparisons.paired_difference({0: 0.5}, {1: 0.5}) is None
    with pytest.raises(ValueError, match="Did you mean 'mine'"):
        tables.sections(collect(Path("runs")), "min")
    runs = list(csv.DictReader(tables.runs_csv(collect(Path("runs")).studies).splitlines()))
    assert [(r["seed"], r["last_accuracy"]) for r in runs if r["name"] == "mine"][2] == (
        "2",
        "0.63",
    )
    assert len(runs) == 7


def test_the_latex_table_has_methods_by_data_sets_and_the_best_fair_score_in_bold(add):
    for data, label, scores, forgetting, leaks in [
        ("A", "x", (0.5, 0.7), 0.2, []),
        ("A", "y", (0.4, 0.4), 0.1, []),
        ("A", "z", (0.9, 0.9), 0.0, ["batch_voting"]),
        ("B", "y", (0.3, 0.3), 0.1, []),
    ]:
        for seed, score in enumerate(scores):
            changes = {"last_accuracy": score, "forgetting": forgetting, "leaks": leaks}
            add({"seed": seed, "label": label}, {"data": data}, class_sources=[data], **changes)
    text = latex.paper_tables(collect(Path("runs")).studies, ["last", "forgetting"])
    lines = text.replace(r"\,$\pm$\,", "±").splitlines()
    assert r"x & \textbf{60.0±14.1} & 20.0±0.0 & -- & -- \\" in lines
    assert r"y & 40.0±0.0 & \textbf{10.0±0.0} & \textbf{30.0±0.0} & \textbf{10.0±0.0} \\" in lines
    assert r"z & 90.0±0.0$^\dagger$ & 0.0±0.0$^\dagger$ & -- & -- \\" in lines
    assert text.count(r"\begin{table}") == 1 and "resizebox" not in text


def test_empty_and_constant_columns_are_stated_once():
    rows = [{"Method": name, "Seeds": "3", "Marks": "", "MB": name} for name in "12"]
    table = tables.Table("", rows)
    assert (table.columns, table.constant) == (["Method", "MB"], {"Seeds": "3"})


def test_published_scores_stand_beside_ours(add):
    add({"published": {"last_accuracy": 0.922, "matches": True}}, last_accuracy=0.915)
    found = collect(Path("runs"))
    (row,) = tables.sections(found, None)[tables.PUBLISHED][0].rows
    assert (row["Published %"], row["Ours %"], row["Difference"]) == ("92.20", "91.50", "-0.70")
    bars = figures._published(found.studies).axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx([92.2, 91.5])


@pytest.mark.parametrize("costs", [(1.21e12, 1.23e12), (2e9, 5e10), (0, 1e9, 1e15), (7e9,)])
def test_every_range_of_flops_has_numbers_and_every_point_its_name(add, costs):
    for cost in costs:
        add({"label": f"m{cost}"}, compute={"training_flops": cost})
    figure = figures._scatter(collect(Path("runs")).studies[0], figures._FLOPS, figures._LAST)
    (axes,) = figure.axes
    low, high = axes.get_xlim()
    numbers = {t.get_text() for t in axes.get_xticklabels() if low <= t.get_position()[0] <= high}
    assert len(numbers - {""}) >= 2
    assert {text.get_text() for text in axes.texts} >= {f"m{cost}" for cost in costs}
