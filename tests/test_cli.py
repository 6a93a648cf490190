import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import probe_images, result, save_npz
from PIL import Image

from avalanche_realistic.benchmarks.catalog import CATALOG
from avalanche_realistic.cli import COMMANDS, main
from avalanche_realistic.cli.arguments import parse
from avalanche_realistic.experiments import assemble, demo, recipes
from avalanche_realistic.experiments.loading import load_model
from avalanche_realistic.models.nets import NETS
from avalanche_realistic.plugins import CodaPromptPlugin


@pytest.mark.draws
def test_a_run_writes_all_that_is_needed_to_repeat_it(command, capsys):
    options = "--method ranpac --online --per-class 4,2 --options.projection_size 64 --out a"
    assert main([*command, *options.split(), "--options.ridge", "1e-1"]) == 0
    found = result("a")
    assert (found["format_version"], found["train_passes"], found["leaks"]) == (1, 1, [])
    assert found["last_accuracy"] == found["average_accuracy"] == 1
    assert found["accuracy_matrix"][1] == [1, 1, None, None]
    assert found["memory"]["total_bytes"] == sum(found["memory"]["by_kind"].values()) > 0
    assert found["settings"]["options"]["ridge"] == 0.1 and found["settings"]["batch_size"] == 10
    assert sorted(found["class_order"]) == list(range(8)) and "torch" in found["versions"]
    assert "100.00" in capsys.readouterr().out and Image.open("a/result.png").width > 500
    Path("again.yaml").write_text(json.dumps(found["settings"]))
    assert main(["run", "again.yaml", "--out", "b"]) == 0
    assert result("b")["memory"]["items"] == found["memory"]["items"]


def test_a_folder_is_never_overwritten_by_another_run(command, capsys):
    command = [*command, "--method", "ncm", "--out", "a"]
    assert main(command) == 0
    before = Path("a/result.json").read_bytes()
    assert main([*command, "--eval-batch-size", "3"]) == 0
    assert main([*command, "--seed", "1"]) == 2
    assert "seed: 0 -> 1" in capsys.readouterr().err
    with FileLock("a/.lock"):
        assert main(command) == 2
    assert "Another run is working" in capsys.readouterr().err
    save_npz("colours.npz", train=6)
    assert main(command) == 2
    assert "data content" in capsys.readouterr().err
    assert Path("a/result.json").read_bytes() == before


def test_offline_runs_count_their_passes_also_in_workers(command):
    assert main([*command, *"--method finetune --epochs 3 --workers 1 --out a".split()]) == 0
    assert result("a")["train_passes"] == 3


@pytest.mark.draws
def test_a_joint_run_is_the_reference_for_intransigence(command):
    assert (
        main(
            [*command, *"--method joint --options.only_last true --evaluate final --out j".split()]
        )
        == 0
    )
    assert main([*command, *"--method ncm --reference j --out n".split()]) == 0
    assert result("j")["average_accuracy"] is None
    assert result("n")["intransigence"] == pytest.approx(result("j")["last_accuracy"] - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs --method"),
        ("--method ranpak", "Did you mean 'ranpac'"),
        ("--method ranpac --options.rigde 1", "Did you mean 'ridge'"),
        ("--method ranpac --options.ridge soft", "ridge"),
        ("--method ranpac --options.transforms.flop true", "flop"),
        ("--method ncm --epochs two", "epochs"),
        ("--method ncm --epochs 0", "epochs must be at least 1"),
        ("--method ncm --per-class 5", "per_class"),
        ("--method ncm --online --epochs 2", "1 epoch"),
        ("--method ncm --device abacus", "abacus"),
        ("--method ncm --optimizer.name Adamm", "Did you mean 'Adam"),
        ("--method ncm --benchmark.shot 1", "Did you mean 'shots'"),
        ("--method ncm --evaluate-on valid", "benchmark.validation"),
        ("--method ncm --memory-budget 0.0001", "needs at least 0.001024 MB"),
    ],
)
def test_bad_input_gets_a_message(command, capsys, arguments, message):
    assert main([*command, *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_recipes_as_people_save_them(tmp_path):
    lines = [
        "\ufeffmethod: ranpac",
        "data: données.npz",
        "per-class: 6,2",
        "optimizer:",
        " lr: 1e-3",
    ]
    text = "\r\n".join(lines)
    (tmp_path / "r.yaml").write_bytes(text.encode())
    settings = recipes.resolve("r.yaml")
    assert (settings.data, settings.per_class) == (["données.npz"], (6, 2))
    assert settings.optimizer == {"name": "SGD", "lr": 0.001, "momentum": 0.9, "weight_decay": 5e-4}
    (tmp_path / "r.yaml").write_text("method: ncm\nepocs: 2")
    with pytest.raises(ValueError, match="Did you mean 'epochs'"):
        recipes.resolve("r.yaml")


@pytest.mark.parametrize("name", list(recipes.shipped("recipes")))
@pytest.mark.parametrize("online", [False, True])
def test_every_shipped_recipe_resolves_and_builds(name, online):
    settings = recipes.resolve(name, **{"online": True} if online else {})
    assert assemble.make_method(settings).plugin.leaks == []
    assert set(settings.data) <= set(CATALOG) and settings.published["source"]
    assert settings.backbone in NETS or any(mark in settings.backbone for mark in ".:")
    assert not online or (settings.epochs, settings.batch_size) == (1, 10)


def test_list_names_everything(capsys):
    assert main(["list"]) == main(["list", "ranpac"]) == 0
    words = capsys.readouterr().out.split()
    assert {*recipes.methods(), *recipes.shipped("recipes"), *CATALOG, *NETS, "ridge"} <= set(words)


def test_the_demo_compares_methods(command, capsys):
    assert main(["demo", "--out", "d", "--device", "cpu"]) == 0
    assert all(result(f"d/{method}")["train_passes"] == 1 for method in demo.METHODS)
    assert "ranpac" in capsys.readouterr().out and Path("d/demo.png").exists()


def test_only_slurm_needs_its_extra(monkeypatch, capsys):
    monkeypatch.setattr("avalanche_realistic.cli.sweep.find_spec", lambda name: None)
    assert main(["sweep", "small", "--slurm"]) == 2
    assert "avalanche-realistic[slurm]" in capsys.readouterr().err and not Path("runs").exists()


def test_help_and_list_load_no_tensor_library():
    code = (
        "import sys; from avalanche_realistic.cli import main; main(['list'])\n"
        "try: main(['run', '--help'])\n"
        "finally: assert not {'torch', 'avalanche', 'numpy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "--memory-budget" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "line",
    ["options:", "optimizer:", "seed:", "benchmark:", "published:", "with:", "epochs:", "setting:"]
    + ["optimizer: {name: , lr: }", "schedule: {shape: }", "options: {projection_size: }"],
)
def test_a_blank_key_keeps_its_default(line):
    Path("blank.yaml").write_text(f"method: ranpac\ndata: digits\n{line}")
    Path("absent.yaml").write_text("method: ranpac\ndata: digits")
    blank, absent = (recipes.resolve(name) for name in ("blank.yaml", "absent.yaml"))
    assert replace(blank, options={}) == absent
    assert assemble.make_method(blank).options == assemble.make_method(absent).options


class Empty(CodaPromptPlugin):
    def __init__(self, *, undocumented: int = 3, **shared):
        super().__init__(**shared)


def test_a_subclass_inherits_the_defaults_of_its_method(capsys):
    for online in (False, True):
        ours, theirs = (
            recipes.resolve(method=name, data="digits", online=online)
            for name in ("coda_prompt", "test_cli:Empty")
        )
        assert replace(theirs, method="coda_prompt") == ours
    assert recipes.resolve(method="test_cli:Empty", data="digits").epochs == 20
    for path in ("test_cli:Empty", "avalanche.training.plugins:ReplayPlugin"):
        assert main(["list", path]) == 0
    assert {"undocumented", "mem_size"} <= set(capsys.readouterr().out.split())
    assert main(["list", "test_cli:Absent"]) == main(["list", "test_cli:json"]) == 2


def test_every_file_of_a_run_can_be_read_by_the_group(command):
    before = os.umask(0o027)
    try:
        assert main([*command, *"--method ncm --out a".split()]) == 0
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("a").glob("[!.]*")} == {0o640}


def test_the_last_batch_can_be_dropped(command, capsys):
    command = [*command, *"--method finetune --drop-last --batch-size".split()]
    assert main([*command, "4", "--out", "a"]) == 0
    assert result("a")["compute"]["updates"] == 4 * (10 // 4)
    assert main([*command, "11"]) == 2 and "nothing to train on" in capsys.readouterr().err


def test_addons_are_named_the_same_way_in_flags_and_files():
    _, flags = parse(
        COMMANDS, "run --with rehearsal alignment --with.rehearsal.memory_size 9".split()
    )
    expected = {"rehearsal": {"memory_size": 9}, "alignment": {}}
    assert recipes.resolve(method="ncm", data="digits", **flags).addons == expected
    for written in (
        "[{rehearsal: {memory-size: 9}}, alignment]",
        "{rehearsal: {memory_size: 9}, alignment: }",
    ):
        Path("r.yaml").write_text(f"method: l2p\ndata: digits\nwith: {written}")
        assert recipes.resolve("r.yaml").addons == expected
    assert recipes.resolve("r.yaml").name == "l2p + rehearsal + alignment"


def test_addons_share_the_budget_and_come_back_with_the_model(command, capsys):
    command = [*command, *"--method finetune --online --options.freeze_backbone true".split()]
    flags = "--with rehearsal alignment --with.alignment.draws 8 --memory-budget 0.04 --out a"
    assert main([*command, *flags.split()]) == 0
    found = result("a")
    assert found["sized"]["alignment.covariance"] in ("full", "diagonal", *range(1, 16))
    assert found["memory"]["by_kind"]["image"] >= 768 * found["sized"]["rehearsal.memory_size"] > 0
    assert 30_000 < found["memory"]["total_bytes"] <= 40_000 and found["train_passes"] == 1
    assert found["settings"]["addons"]["alignment"]["online"]
    assert load_model("a")(probe_images()).shape == (16, 8)
    assert main([*command, *flags.replace("draws 8", "draws 9").split()]) == 2
    assert "addons.alignment.draws: 8 -> 9" in capsys.readouterr().err
    assert main([*command, "--with", "rehersal"]) == 2
    assert "Did you mean 'rehearsal'" in capsys.readouterr().err
    assert main(["list"]) == main(["list", "rehearsal"]) == 0
    assert {*assemble.addon_classes(), "memory_size"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("template", ["{}", "{}, a kind of pet.", "a photo: {}", "a {} # one"])
def test_a_prompt_template_is_taken_as_it_is_typed(template):
    _, values = parse(COMMANDS, ["run", "--method", "zero_shot", "--options.template", template])
    assert assemble.make_method(recipes.resolve(data=["x"], **values)).plugin.template == template
