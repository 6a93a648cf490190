"""What makes two runs the same run, for resuming and for reports."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import result, save_npz, tiny_vit

import avalanche_realistic
from avalanche_realistic.cli import main
from avalanche_realistic.experiments import assemble, recipes, released, user_code
from avalanche_realistic.experiments import run as running
from avalanche_realistic.experiments.report.groups import collect


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(running, "draw", lambda *_: None)


def cli(line):
    return main(f"run --backbone mlp --experiences 2 {line}".split())


def seeds_by_row():
    return sorted(len(g.results) for study in collect(Path("runs")).studies for g in study.groups)


def interrupt(**given):
    def stop(share):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        running.run(recipes.resolve(backbone="mlp", experiences=2, **given), on_progress=stop)


def test_data_counts_by_its_content_and_not_by_its_path(capsys):
    path = save_npz("m.npz")
    drawn = "--method ncm --benchmark.shots 3 --benchmark.validation 0.2"
    assert cli(f"{drawn} --data m.npz --out runs/a") == 0
    assert cli(f"{drawn} --data ./m.npz --out runs/a") == 0
    assert cli(f"{drawn} --data {Path(path).resolve()} --seed 1 --out runs/b") == 0
    assert seeds_by_row() == [2]
    save_npz("m.npz", y_train=np.arange(88)[::-1] % 8)
    assert cli(f"{drawn} --data m.npz --out runs/a") == 2
    assert "data content changed" in capsys.readouterr().err
    assert cli(f"{drawn} --data m.npz --seed 2 --out runs/c") == 0
    assert seeds_by_row() == [1, 2]


def test_weights_count_by_their_content(monkeypatch, capsys):
    flags = f"--method ncm --data {save_npz('m.npz')} --backbone local-dir:"
    monkeypatch.setattr(assemble, "create_backbone", lambda *_: tiny_vit(seed=0))
    assert cli(f"{flags}w --out runs/a") == cli(f"{flags}./w --out runs/a") == 0
    assert cli(f"{flags}./w --seed 1 --out runs/b") == 0
    monkeypatch.setattr(assemble, "create_backbone", lambda *_: tiny_vit(seed=1))
    assert cli(f"{flags}w --out runs/a") == 2 and "weights changed" in capsys.readouterr().err
    assert cli(f"{flags}w --seed 2 --out runs/c") == 0
    assert seeds_by_row() == [1, 2]


def test_an_option_given_at_its_default_is_the_same_run():
    flags = f"--method finetune --data {save_npz('m.npz')} --out a"
    assert cli(flags) == cli(f"{flags} --options.masked false") == 0
    assert cli(f"{flags} --options.masked true") == 2


def test_a_leaky_runs_test_batches_count(command, capsys):
    command = [*command, *"--method l2p --epochs 1 --options.batch_voting true".split()]
    assert main([*command, "--out", "runs/a"]) == 0
    assert main([*command, *"--eval-batch-size 1 --out runs/a".split()]) == 2
    assert "eval_batch_size: 64 -> 1" in capsys.readouterr().err
    assert main([*command, *"--eval-batch-size 1 --seed 1".split()]) == 0
    assert seeds_by_row() == [1, 1]


FILES = {
    "own_method.py": (
        "from avalanche_realistic.plugins import NCMPlugin\nfrom own_tools.maths import RATE\n"
        "class Mine(NCMPlugin):\n    def later(self):\n        import own_lazy\n"
    ),
    "own_tools/__init__.py": "",
    "own_tools/maths.py": "from .constants import RATE\n",
    "own_tools/constants.py": "RATE = 1\n",
    "own_lazy.py": "",
    "own_plots.py": "",
}


@pytest.fixture
def edit(monkeypatch):
    """Appends to one of a user's files, as between two commands."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_tools").mkdir()

    def append(name, text):
        Path(name).write_text(FILES[name] + text)
        for module in [module for module in sys.modules if module.startswith("own_")]:
            del sys.modules[module]

    for name in FILES:
        append(name, "")
    return append


@pytest.mark.parametrize("name", FILES)
def test_a_methods_code_includes_the_users_modules_that_it_imports(edit, name):
    before = user_code.code_digest("own_method:Mine")
    edit(name, "\n# a remark\n")
    assert user_code.code_digest("own_method:Mine") == before
    edit(name, "CHANGED = True\n")
    assert (user_code.code_digest("own_method:Mine") == before) == (name == "own_plots.py")


def test_an_edited_method_gets_a_folder_of_its_own_or_is_refused(edit, capsys):
    flags = f"--method own_method:Mine --data {save_npz('m.npz')}"
    assert cli(flags) == cli(f"{flags} --out a") == 0
    edit("own_tools/constants.py", "RATE = 2\n")
    assert cli(f"{flags} --out a") == 2 and "code changed" in capsys.readouterr().err
    assert cli(f"{flags} --seed 1") == cli(flags) == 0
    assert seeds_by_row() == [1, 2]


def change_defaults(monkeypatch, name, **changes):
    method = recipes.methods()[name]
    monkeypatch.setitem(
        recipes.methods(), name, replace(method, defaults=method.defaults | changes)
    )


def test_a_run_keeps_the_version_and_the_defaults_that_it_began_with(monkeypatch):
    first, flags = avalanche_realistic.__version__, f"--method finetune --data {save_npz('m.npz')}"
    assert cli(f"{flags} --seed 1 --out runs/whole") == cli(f"{flags} --out whole") == 0
    interrupt(method="finetune", data=["m.npz"], out="runs/cut")
    monkeypatch.setattr(avalanche_realistic, "__version__", "9.0")
    change_defaults(monkeypatch, "finetune", epochs=3, options={"masked": True})
    assert cli(f"{flags} --epochs 2 --out runs/cut") == 2
    assert cli(f"{flags} --out runs/cut") == 0
    versions = result("runs/cut")["versions"]
    assert (versions["avalanche-realistic"], versions["finished by"]) == (first, "9.0")
    assert result("runs/cut")["identity"] == result("whole")["identity"]
    assert result("runs/cut")["accuracy_matrix"] == result("whole")["accuracy_matrix"]
    assert seeds_by_row() == [1, 1]


def test_a_folder_of_0_2_0_is_known_by_that_versions_defaults(monkeypatch, capsys):
    given = {"method": "er_ace", "data": [save_npz("m.npz")], "epochs": 2}
    then = released.resolve(recipes.resolve(backbone="mlp", experiences=2, **given))
    interrupt(**given, batch_size=10, optimizer={"name": "SGD", "lr": 0.1}, out="cut")
    recorded = {key: then.as_plain()[key] for key in released._RECORDED}
    recorded["data content"] = assemble.make_tasks(then).digest()
    Path("cut/run.json").write_text(json.dumps({"format_version": 1, "identity": recorded}))
    change_defaults(monkeypatch, "er_ace", batch_size=7)
    assert cli("--method er_ace --data m.npz --out cut") == 2
    assert "epochs: 2 -> 1" in capsys.readouterr().err
    assert cli("--method er_ace --data ./m.npz --epochs 2 --out cut") == 0
    assert (result("cut")["settings"]["batch_size"], result("cut")["identity"]["version"]) == (
        10,
        "0.2.0",
    )


def test_the_folder_names_of_0_2_0_are_found_again():
    given = {"data": ["digits"], "per_class": "8,4", "experiences": 3, "backbone": "mlp"}
    assert released.folder_hash(recipes.resolve(method="er_ace", **given)) == "b75f339c"
