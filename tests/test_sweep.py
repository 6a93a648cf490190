import os
import signal
from pathlib import Path

import pytest
from avalanche.core import SupervisedPlugin
from helpers import NAMES, colour_source, result, save_npz

from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.cli import main
from avalanche_realistic.experiments import assemble, recipes
from avalanche_realistic.experiments.sweep import Job, read_sweep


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
    assert main(["sweep", "s.yaml", "--out", "o"]) == 1
    assert capsys.readouterr().out.count("failed: ERACEPlugin cannot fit") == 2
    finished = {path: path.stat().st_mtime_ns for path in Path("o").glob("*/result.json")}
    assert len(finished) == 6 and len(list(Path("o").glob("*/error.txt"))) == 2
    assert {result(path.parent)["settings"]["optimizer"]["lr"] for path in finished} == {0.001}

    lines[1:3] = ['methods: ["test_sweep:Dies", ncm, gaussian]', "budgets: [0.4]"]
    Path("s.yaml").write_text("\n".join(lines[:3]), encoding="utf-8")
    assert main(["sweep", "s.yaml", "--out", "o"]) == 1
    out = capsys.readouterr().out
    assert "Finished runs: 1 of 3" in out and "was killed" in out and "done" in out
    assert all(path.stat().st_mtime_ns == time for path, time in finished.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: [ncm]\nseed: [0]", "Did you mean 'seeds'"),
        ("methods: [ranpak]", "Did you mean 'ranpac'"),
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
    runs, _ = read_sweep(name, Path("o"), seed=0)
    assert len({settings.out for settings in runs}) == len(runs) >= 8
    for settings in {settings.name: settings for settings in runs}.values():
        assert assemble.make_method(settings).plugin.leaks == []


def test_a_pre_empted_job_asks_to_be_queued_again():
    assert Job().checkpoint("settings").args == ("settings",)


def test_an_upstream_plugin_runs_by_its_import_path(command):
    options = "--method avalanche.training.plugins:ReplayPlugin --options.mem_size 8 --out a"
    assert main([*command, *options.split()]) == 0
    assert result("a")["memory"]["by_kind"]["image"] == 8 * 768


def test_class_name_files_as_people_save_them():
    names = ["crème brûlée", *NAMES[1:8]]
    Path("names.txt").write_bytes(("\ufeff" + " \r\n".join(names) + "\r\n\r\n").encode())
    assert make_benchmark(colour_source(), class_names="names.txt").class_names == names
    with pytest.raises(ValueError, match="8 names for 3 classes"):
        make_benchmark(colour_source(classes=3), class_names="names.txt")
