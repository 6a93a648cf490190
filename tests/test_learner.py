"""A finished run predicts, learns more, and is saved, from Python and from the command line."""

import csv
import io
import json
import random
import runpy
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from cases import every_method
from helpers import NAMES, result, tiny_vit
from PIL import Image
from released import stand_ins
from safetensors.torch import save_file
from torch.testing import assert_close
from trained import photos, tiny_runs, train  # noqa: F401

from avalanche_realistic import load_run
from avalanche_realistic.benchmarks import Source, Split, make_benchmark
from avalanche_realistic.benchmarks.images import ArrayImages
from avalanche_realistic.cli import main
from avalanche_realistic.experiments import assemble, learning
from avalanche_realistic.experiments.loading import load_model
from avalanche_realistic.models.backbone import create_backbone
from avalanche_realistic.ops import packed
from avalanche_realistic.plugins.core.stream import UnsupportedStream

ARCHIVE = ZipFile(Path(__file__).with_name("released") / "0.2.0.zip")
INDEX = json.loads(ARCHIVE.read("index.json"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


@every_method
def test_every_method_predicts_learns_is_saved_and_learns_again(method):
    learner, probes = load_run(train(method)), photos("probes", range(7), 1, seed=7)
    tested = make_benchmark("first", n_experiences=1).task_images["test"][0]
    files = [sample.images.paths[sample.row] for sample in tested.samples]
    with torch.no_grad():
        expected = learner.model(tested.batch(range(4))[0] / 255).softmax(1)
    assert_close(learner.probabilities(files), expected, atol=1e-5, rtol=0)

    shutil.rmtree("first")
    photos("second", [4, 5]), photos("third", [6])
    if method == "joint":  # it is no continual learner, and needs all of the old images
        with pytest.raises(ValueError, match="needs the images"):
            learner.learn("second")
        return
    learner.learn("second").save("saved")
    again = load_run("saved")
    assert_close(again.probabilities(probes), learner.probabilities(probes), atol=1e-5, rtol=0)
    found = again.learn("third").probabilities(probes)
    assert again.class_names == "blue green red yellow cyan pink white".split()
    assert sorted(again.model.head.classes) == list(range(7))
    assert found.shape == (7, 7) and (again.model(torch.rand(1, 3, 20, 20)).isfinite()).all()


@pytest.mark.parametrize(
    "line", ["strata --memory-budget 0.02", "ncm --seed 3", "gaussian --seed 1"]
)
def test_adding_a_folder_equals_learning_all_at_once(line):
    method, flags = line.split(" ", 1)
    photos("second", [4, 5, 6]), photos("probes", range(7), 2, seed=7)
    before = contents(train(method, flags))
    assert not main("learn run second --out added".split())
    whole, added = load_run(train(method, flags, "whole", "first second")), load_run("added")
    assert added.class_names == whole.class_names and contents("run") == before
    assert_close(added.probabilities("probes"), whole.probabilities("probes"), atol=1e-4, rtol=0)
    images = torch.rand(4, 3, 20, 20)
    assert_close(added.model(images), whole.model(images), atol=1e-3, rtol=1e-3)
    assert added.predict("probes") == [name for name in sorted(NAMES[:7]) for _ in "12"]
    assert (added.lessons[0].training_images, added.lessons[0].accuracy) == (12, 1.0)


def test_known_names_merge_and_equal_labels_are_not_taken_for_the_last_task():
    learner = load_run(train("strata"))
    for seed in (1, 2):
        photos(f"more{seed}", [0, 4], 3, seed, str.upper)
        learner.learn(f"more{seed}", test_share=0).save(f"saved{seed}")
        learner = load_run(f"saved{seed}")
    assert learner.class_names == ["blue", "green", "red", "yellow", "PINK"]
    head = learner.model.head
    assert dict(zip(head.classes, head.counts.tolist(), strict=True)) == {
        0: 4,
        1: 4,
        2: 10,
        3: 4,
        4: 6,
    }
    first, second = learner.lessons
    assert (first.new_classes, first.known_classes, first.accuracy) == (["PINK"], ["red"], None)
    assert (second.new_classes, second.known_classes) == ([], ["PINK", "red"])


def test_one_photo_makes_a_class_and_clip_reads_its_name():
    (photo,) = photos("one", [5], 1)
    assert load_run(train("zero_shot")).learn("one").predict(photo) == ["cyan"]


@pytest.mark.parametrize(
    "line",
    [
        "er_ace --online --memory-budget 0.04",
        "derpp --online --memory-budget 0.0395",
        "icarl --memory-budget 0.07",
        "ranpac --online --memory-budget 0.05",
        "finetune --with rehearsal alignment --options.freeze_backbone true --memory-budget 0.03",
    ],
)
def test_the_budget_holds(line):
    photos("second", [4, 5, 6, 7])
    load_run(train(*line.split(" ", 1))).learn("second").save("saved")
    budget, learner = float(line.split()[-1]), load_run("saved")
    assert 0.7 * budget < learner.lessons[0].memory_mb <= budget
    assert json.loads(Path("saved/learner.json").read_text())["sized"] != result("run")["sized"]


def test_a_narrowed_projection_holds_the_sums_of_its_remaining_columns():
    photos("second", [4, 5, 6, 7])
    flags = "--online --memory-budget 0.05 --benchmark.test_share 0.2"
    learner = load_run(train("ranpac", flags)).learn("second")
    tasks = make_benchmark(["first", "second"]).task_images["train"]
    images = torch.cat([task.batch(range(len(task)))[0] for task in tasks]) / 255
    model = learner.model
    hidden = (model.encode(model.prepare(images)).double() @ model.head.projection.double()).relu()
    gram = packed.unpack(model.head.gram).double()
    assert_close(gram.tril(), (hidden.T @ hidden).tril(), rtol=1e-4, atol=1e-2)


def test_a_budget_that_cannot_hold_is_refused_until_it_is_raised():
    photos("second", [4, 5, 6, 7])
    learner = load_run(train("l2p", "--memory-budget 0.0084"))
    with pytest.raises(ValueError, match=r"needs at least 0\.008\d+ MB.*--memory-budget"):
        learner.learn("second")
    assert learner.learn("second", memory_budget=0.01).lessons[0].memory_mb <= 0.01


def test_a_failure_leaves_the_learner_as_it_was(monkeypatch):
    learner, files = load_run(train("task_models")), photos("second", [3, 4])
    before = learner.probabilities(files)
    with pytest.raises(UnsupportedStream, match="yellow"):
        learner.learn("second")
    shutil.rmtree("second/yellow")
    monkeypatch.setattr(learning, "Lesson", lambda **_: sys.exit())
    with pytest.raises(SystemExit):
        learner.learn("second")
    photos("second", [3])
    assert len(learner.class_names) == 4 and torch.equal(learner.probabilities(files), before)


def test_saving_harms_no_folder_and_no_random_numbers_change():
    before = contents(train("ncm"))
    photos("second", [4])
    state = torch.get_rng_state(), random.getstate()
    learner = load_run("run").learn("second")
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == random.getstate()
    learner.save("saved")
    for folder in ("run", "saved", "run/result.json"):
        with pytest.raises(ValueError, match="folder"):
            learner.save(folder)
    assert main("learn run second --out run".split()) == 2 and contents("run") == before
    assert load_model("saved").class_names == learner.class_names


def test_a_task_aware_run_chooses_within_a_task():
    files = photos("second", [4, 5])
    learner = load_run(train("gpm", "--benchmark.task_aware true")).learn("second")
    for task, classes in enumerate([*result("run")["task_classes"], [4, 5]]):
        assert_close(learner.probabilities(files, task)[:, classes].sum(1), torch.ones(10))
    with pytest.raises(ValueError, match="from 0 to 2"):
        learner.predict(files, task=3)
    with pytest.raises(ValueError, match="not task-aware"):
        load_run(train("ncm", out="other")).predict(files, task=0)


@pytest.mark.parametrize("flags", ["--stop-after 1", "--setting blurry", "--compute-budget 1e6"])
def test_other_streams_go_on(flags):
    learner = load_run(train("strata", flags))
    files = photos("second", range(5), seed=4)
    assert learner.learn("second").predict(files) == [file.parent.name for file in files]


def test_a_prediction_depends_on_its_photo_alone_in_any_form():
    learner, files = load_run(train("l2p", "--options.batch_voting true")), photos("p", range(4), 1)
    together = learner.probabilities(files)
    assert torch.equal(together, torch.cat([learner.probabilities(str(f)) for f in files]))
    assert torch.equal(together, learner.probabilities(map(Image.open, files)))
    assert learner.predict([]) == [] and learner.probabilities([]).shape == (0, 4)
    with pytest.raises(ValueError, match="missing.png"):
        learner.predict([files[0], "missing.png"])
    with pytest.raises(ValueError, match="`model`"):
        learner.predict(torch.rand(1, 3, 20, 20))


def test_predict_writes_csv_and_lists_unreadable_files(capsys):
    photos("first", range(4), spell=lambda name: name.replace("red", "=red, é"))
    train("ncm")
    files = photos("new", [0, 1], 20, seed=3)
    Path("new/green/broken.jpg").write_bytes(files[0].read_bytes()[:200])
    Path("new/notes.txt").write_text("not a photo")
    capsys.readouterr()
    assert not main("predict run new --top 2".split())
    out, err = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(out)))
    assert {row["file"]: row["class"] for row in rows} == {
        str(file): file.parent.name.replace("red", "'=red, é") for file in files
    }
    assert all(float(row["probability"]) > float(row["probability_2"]) for row in rows)
    assert "broken.jpg" in err and "40 of 41" in err
    assert not main("predict run new --top 2 --out table.csv".split())
    for bad in ("new/green/broken.jpg", "nowhere", "run", "new --out run/result.json"):
        assert main(f"predict run --out table.csv {bad}".split()) == 2
    assert Path("table.csv").read_text(encoding="utf-8") == out


def test_photos_are_read_only_as_they_are_needed():
    learner, (file,) = load_run(train("ncm")), photos("one", [0], 1)
    endless = iter([file] * 10_000)
    next(learner.stream(endless))
    assert len(list(endless)) >= 10_000 - 64


def test_a_folder_makes_us_import_code_only_if_we_are_told_to(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    Path("own_ncm.py").write_text(
        "from avalanche_realistic.plugins import NCMPlugin\nclass Own(NCMPlugin): pass\n"
    )
    train("own_ncm:Own")
    del sys.modules["own_ncm"]
    record = result(train("ncm", out="net"))
    record["settings"]["backbone"] = "own_ncm:Own"
    Path("net/result.json").write_text(json.dumps(record))
    for folder in ("run", "net"):
        with pytest.raises(ValueError, match="trust_code"):
            load_run(folder)
    assert "own_ncm" not in sys.modules
    assert not main("predict run first/red --trust-code".split())


def test_an_own_backbone_finds_its_weights_where_they_have_moved(monkeypatch):
    monkeypatch.setattr(assemble, "create_backbone", create_backbone)
    save_file(tiny_vit(seed=1).state_dict(), "weights.safetensors")
    train("ncm", "--backbone helpers:tiny_vit --weights weights.safetensors")
    before = load_run("run", trust_code=True).probabilities("first")
    Path("weights.safetensors").rename("moved.safetensors")
    moved = load_run("run", trust_code=True, weights="moved.safetensors")
    assert torch.equal(moved.probabilities("first"), before)
    save_file(tiny_vit(seed=2).state_dict(), "weights.safetensors")
    with pytest.raises(ValueError, match="other backbone weights"):
        load_run("run", trust_code=True)


def test_folders_without_a_model_say_why():
    train("ncm", "--benchmark.permuted true")
    with pytest.raises(ValueError, match="shuffled pixels"):
        load_run("run").predict("first")
    for name, message in (("state.safetensors", "no model"), ("result.json", "not finished")):
        Path("run", name).unlink()
        with pytest.raises(FileNotFoundError, match=message):
            load_run("run")


@pytest.mark.parametrize("name", INDEX)
def test_a_folder_of_0_2_0_predicts_photos_and_learns(name, monkeypatch):
    monkeypatch.setattr(assemble, "create_backbone", stand_ins.backbone)
    ARCHIVE.extractall(members=[n for n in ARCHIVE.namelist() if n.startswith(f"{name}/finished")])
    learner = load_run(f"{name}/finished")
    probes = list(map(Image.fromarray, stand_ins.images(1, 2)[0]))
    expected = torch.tensor(INDEX[name]["logits"]).softmax(1)
    assert_close(learner.probabilities(probes), expected, atol=1e-4, rtol=0)
    if name != "joint":
        pixels, labels = stand_ins.images(4, 5)
        split = Split(ArrayImages(255 - pixels[labels < 2]), labels[labels < 2])
        learner.learn(Source("dark", split, split, ["black", "brown"])).save("saved")
        found = load_run("saved").probabilities(probes)
        assert found.shape == (6, 8)
        assert_close(found, learner.probabilities(probes), atol=1e-5, rtol=0)


def test_the_example_runs_the_commands_of_the_manual():
    root = Path(__file__).parents[1]
    example = runpy.run_path(str(root / "examples/add_classes.py"))
    manual = (root / "docs/trained-models.md").read_text()
    assert all(f"avalanche-realistic {command}\n" in manual for command in example["COMMANDS"])
    assert example["main"](["--out", "here"]) > 0.5  # on a small random ViT, and chance is 0.1
