import runpy
from pathlib import Path

import timm
from helpers import save_npz, tiny_vit

from avalanche_realistic.benchmarks import class_counts

EXAMPLES = Path(__file__).parents[1] / "examples"


def script(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


def test_every_example_is_listed_and_has_a_test():
    listed = (EXAMPLES / "README.md").read_text()
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    names = [path.name for path in EXAMPLES.glob("*.py")]
    assert [name for name in names if name not in listed or name not in tests] == []


def test_own_data_is_learned(monkeypatch, capsys):
    backbone = tiny_vit()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: backbone)
    assert script("own_data.py")([str(save_npz("colours.npz"))]) > 0.9
    assert "red" in capsys.readouterr().out


def test_replay_beats_fine_tuning_within_the_budget():
    finetune, *replay = script("compare_under_budget.py")(["--seeds", "1"]).values()
    for run in replay:
        assert run["last_accuracy"] > finetune["last_accuracy"] + 0.3
        assert 290_000 < run["memory"]["total_bytes"] <= 300_000
    assert "ER-ACE" in Path("runs/comparison/report/results.tex").read_text()


def test_the_streams_are_what_their_titles_say():
    plain, blurry, tailed, returning = map(
        class_counts, script("realistic_streams.py")([]).values()
    )
    assert (plain > 0).sum() == 10 < min((blurry > 0).sum(), (returning > 0).sum())
    assert tailed.sum(1).min() < 0.1 * tailed.sum(1).max()
    assert Path("streams.png").exists()


def test_the_small_method_learns_and_passes_its_audit():
    findings, strategy = script("own_method.py")()
    assert [finding.passed for finding in findings] == [True] * 7
    assert sorted(strategy.model.head.classes) == list(range(10))


def test_the_naive_learners_show_the_reviews_table():
    main = script("naive_learners.py")
    results, corners = main(["--seeds", "1", "--epochs", "5", "--out", "picture.png"])
    finetune, task_models, gaussian, vae = (runs["random"][0] for runs in results.values())
    assert min(finetune[0], task_models[0], gaussian[0]) > 95  # all are plastic
    assert finetune[3] > 90 and task_models[1] == task_models[0] and gaussian[3] < 5
    assert finetune[2] < 30 < task_models[2] < 80 < gaussian[2]
    assert vae[2] > task_models[2] and vae[1] == vae[0]  # it never forgets within a task
    assert corners["sides"] < 65 < 95 < corners["diagonals"]
    assert Path("picture.png").exists()
