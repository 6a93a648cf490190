import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from avalanche.core import SupervisedPlugin
from helpers import NAMES, colour_source, result, save_npz

from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.cli import main
from avalanche_realistic.experiments import assemble, recipes
from avalanche_realistic.experiments.sweep import read_sweep
from avalanche_realistic.experiments.sweep.jobs import Job


class Dies(SupervisedPlugin):
    def before_training(self, strategy, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_sweep_survives_failures_and_skips_finished_runs(capsys):
    save_npz("données.npz")
    lines = [
        "\ufeffcommon: {data: données.npz, backbone: mlp, online: true, eval-batch-size: 9}",
        "methods: [ncm, {method: er_ace, optimizer: {lr: 1e-3}}]",
        "budgets: [1e-2, 0.4]",
        "seeds: [0, 1]",
    ]
    Path("s.yaml").write_bytes("\r\n".join(lines).encode())
    assert main(["sweep", "s.yaml", "--out", "o", "--no-report"]) == 1
    assert capsys.readouterr().out.count("failed: ERACEPlugin cannot fit") == 2
    finished = {path: path.stat().st_mtime_ns for path in Path("o").glob("*/result.json")}
    assert len(finished) == 6 and len(list(Path("o").glob("*/error.txt"))) == 2
    assert {result(path.parent)["settings"]["optimizer"]["lr"] for path in finished} == {0.001}

    lines[1:3] = ['methods: ["test_sweep:Dies", ncm, gaussian]', "budgets: [0.4]"]
    Path("s.yaml").write_text("\n".join(lines[:3]), encoding="utf-8")
    assert main(["sweep", "s.yaml", "--out", "o", "--no-report", "--jobs", "2"]) == 1
    out = capsys.readouterr().out
    assert "Finished runs: 1 of 3" in out and "was killed" in out and "done" in out
    assert all(path.stat().st_mtime_ns == then for path, then in finished.items())
    assert len(list(Path("o").glob("gaussian-*/result.json"))) == 1

    save_npz("données.npz", y_train=np.arange(88)[::-1] % 8)
    assert main(["sweep", "s.yaml", "--out", "o"]) == 2
    assert "data content changed" in capsys.readouterr().err


class Waits(SupervisedPlugin):
    """Stops the sweep that runs it, as a user would from outside."""

    def __init__(self, sweep: int):
        self.sweep = sweep

    def before_training(self, strategy, **kwargs):
        Path("pid").write_text(str(os.getpid()))
        os.kill(self.sweep, signal.SIGTERM)
        time.sleep(60)


def test_sigterm_ends_the_worker_too():
    entry = f"{{method: 'test_sweep:Waits', options: {{sweep: {os.getpid()}}}}}"
    Path("s.yaml").write_text(f"common: {{data: {save_npz('a.npz')}}}\nmethods: [{entry}]")
    assert main(["sweep", "s.yaml", "--backbone", "mlp"]) == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_jobs_divide_the_cores_and_cards_unless_a_run_names_its_own():
    def given(**own):
        settings = Job(recipes.resolve(method="ncm", data="digits", **own)).on("cuda:1", 4).settings
        return settings.device, settings.threads

    assert given() == given(device="cuda") == ("cuda:1", 4)
    assert given(device="cpu", threads=2) == given(device="cpu", threads=2, backbone="mlp")
    assert given(device="cpu", threads=2) == ("cpu", 2) and given(backbone="mlp") == ("cuda:1", 1)


def test_an_entry_may_ask_for_the_published_protocol():
    own = "{method: ncm, data: digits, published: {last_accuracy: 0.5, source: A paper}}"
    entries = f"gpm_cifar100, {{recipe: trgp_cifar100, as_published: true}}, {own}"
    Path("s.yaml").write_text(f"methods: [{entries}]\nseeds: [3]\nbudgets:\nslurm:")
    runs = read_sweep("s.yaml", Path("o")).runs
    assert [run.published["matches"] for run in runs] == [False, True, True]
    assert runs[1].options["batch_statistics"] and "batch_statistics" not in runs[0].options
    assert {run.wandb_group for run in runs} == {"o"}
    changed = read_sweep("s.yaml", Path("o"), per_class="5,5").runs
    assert not any(run.published["matches"] for run in changed)


def test_a_path_has_one_folder_however_it_is_spelled():
    Path("b").mkdir()
    save_npz("a.npz"), save_npz("b/a.npz")
    Path("s.yaml").write_text("methods: [ncm]\ndata: [a.npz, ./b/../a.npz, {data: b/a.npz}]")
    assert [run.data for run in read_sweep("s.yaml", Path("o")).runs][1:] == [["b/a.npz"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: [ncm]\nseed: [0]", "Did you mean 'seeds'"),
        ("methods: [ranpak]", "Did you mean 'ranpac'"),
        ("methods: [{method: ranpac, options: {rigde: 1}}]", "Did you mean 'ridge'"),
        ("methods: [ncm]\nmethods: [gpm]", "'methods' is written twice"),
        ("methods: [ncm]\nreport: {columns: [lats]}", "Did you mean 'last'"),
        ("methods: [ncm]\nreport: {baseline: nmc}", "Unknown baseline"),
        ("methods: [ncm]\nsearch: {optimizer.lr: 0.1}", "list of values for optimizer.lr"),
        ("methods: [ncm]\nsearch: {optimizer.rl: [1, 2]}", "argument of Adam 'rl'"),
        ("methods: [ncm]\nsearch: {seed: [1, 2]}", "cannot be searched"),
        ("methods: [ncm]\nsearch: {optimizer.lr: {low: 0.1, high: 1}}", "needs a budget"),
        ("methods: [ncm]\nsearch: {epochs: {low: 0, high: 9, log: true}}", "0 < low"),
        ("methods: [ncm]\nsearch: {epochs: [1, 2]}\ntuning: {task: 2}", "Did you mean 'tasks'"),
        ("methods: ncm", "list of methods"),
        ("methods: [ncm]\ncommon: {epoch: 2}", "Did you mean 'epochs'"),
        (
            f"methods: [ncm]\nseeds: {list(range(101))}\nbudgets: {list(range(100))}",
            "over the limit",
        ),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(text, message):
    Path("s.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_sweep("s.yaml", Path("o"), data=["digits"])


@pytest.mark.parametrize("name", list(recipes.shipped("sweeps")))
def test_shipped_sweeps_expand_to_runs_that_build(name):
    runs = read_sweep(name, Path("o"), seed=0, memory_budget=16).runs
    assert len({settings.out for settings in runs}) == len(runs) >= 8
    for settings in {settings.name: settings for settings in runs}.values():
        assert assemble.make_method(settings).plugin.leaks == [] or settings.as_published


def test_class_name_files_as_people_save_them():
    names = ["crème brûlée", *NAMES[1:8]]
    Path("names.txt").write_bytes(("\ufeff" + " \r\n".join(names) + "\r\n\r\n").encode())
    assert make_benchmark(colour_source(), class_names="names.txt").class_names == names
    with pytest.raises(ValueError, match="8 names for 3 classes"):
        make_benchmark(colour_source(classes=3), class_names="names.txt")
