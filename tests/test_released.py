"""Run folders that earlier versions wrote must open whole, and their interrupted runs must go on.

Each archive in ``released`` holds a finished and an interrupted folder for each command in its
index, and the logits that the finished model gave in that version.
"""

import json
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from helpers import result
from released import stand_ins
from torch.testing import assert_close

import avalanche_realistic
from avalanche_realistic.cli import main
from avalanche_realistic.experiments import assemble
from avalanche_realistic.experiments.loading import load_model

ARCHIVE = ZipFile(Path(__file__).with_name("released") / "0.2.0.zip")
INDEX = json.loads(ARCHIVE.read("index.json"))
ONLINE = ZipFile(Path(__file__).with_name("released") / "0.3.0.zip")
ONLINE_INDEX = json.loads(ONLINE.read("index.json"))
# Their training has been corrected since, so a resumed run ends elsewhere.
CORRECTED = ("er_ace", "er_aml")


@pytest.fixture(params=INDEX)
def name(request, monkeypatch):
    monkeypatch.setattr(assemble, "create_backbone", stand_ins.backbone)
    ARCHIVE.extractall(members=[n for n in ARCHIVE.namelist() if n.startswith(f"{request.param}/")])
    return request.param


def assert_predicts_as_released(folder, name, tolerance):
    with torch.no_grad():
        logits = load_model(folder)(stand_ins.probe())
    assert_close(logits, torch.tensor(INDEX[name]["logits"]), rtol=tolerance, atol=tolerance)


def test_a_finished_run_predicts_as_it_did(name):
    assert_predicts_as_released(f"{name}/finished", name, 1e-4)


def test_an_interrupted_run_ends_as_it_would_have(name):
    stand_ins.save_data("data.npz")
    folder = f"{name}/interrupted"
    assert not main([*INDEX[name]["arguments"].split(), "--out", folder])
    now, then = result(folder), result(f"{name}/finished")
    assert now["compute"]["updates"] == then["compute"]["updates"]
    assert now["accuracy_matrix"][0] == then["accuracy_matrix"][0]
    assert len(now["memory_after_task"]) == 3
    if name not in CORRECTED:
        assert_predicts_as_released(folder, name, 2e-3)
        assert now["accuracy_matrix"] == then["accuracy_matrix"]


@pytest.mark.parametrize("method", ONLINE_INDEX)
def test_an_online_run_of_0_3_0_opens_and_goes_on_with_its_own_defaults(method, monkeypatch):
    monkeypatch.setattr(assemble, "create_backbone", stand_ins.backbone)
    monkeypatch.setattr(avalanche_realistic, "__version__", "9")
    ONLINE.extractall(members=[n for n in ONLINE.namelist() if n.startswith(f"{method}/")])
    entry, finished, folder = ONLINE_INDEX[method], f"{method}/finished", f"{method}/interrupted"
    with torch.no_grad():
        logits = load_model(finished)(stand_ins.probe())
    assert_close(logits, torch.tensor(entry["logits"]), rtol=1e-4, atol=1e-4)
    stand_ins.save_data("data.npz")
    Path("runs").mkdir()
    folder = Path(folder).rename(Path("runs", entry["folder"]))
    assert not main(entry["arguments"].split())
    assert [*Path("runs").iterdir()] == [folder]
    now, then = result(folder), result(finished)
    assert now["compute"]["updates"] == then["compute"]["updates"]
    assert now["accuracy_matrix"][0] == then["accuracy_matrix"][0]
    assert now["settings"]["optimizer"] == then["settings"]["optimizer"]
    assert now["settings"]["options"].items() >= then["settings"]["options"].items()


def test_an_adapting_strata_of_0_4_0_predicts_and_goes_on_as_it_would_have(monkeypatch):
    monkeypatch.setattr(assemble, "create_backbone", stand_ins.backbone)
    ZipFile(Path(__file__).with_name("released") / "0.4.0.zip").extractall()
    entry = json.loads(Path("index.json").read_text())["strata"]
    stand_ins.save_data("data.npz", each=20)
    assert not main([*entry["arguments"].split(), "--out", "strata/interrupted"])
    assert not main(
        [*entry["arguments"].split(), "--options.strength", "1", "--out", "strata/anew"]
    )
    for folder, tolerance in (("finished", 1e-4), ("interrupted", 1e-2), ("anew", 1e-2)):
        with torch.no_grad():
            logits = load_model(f"strata/{folder}")(stand_ins.probe())
        assert_close(logits, torch.tensor(entry["logits"]), rtol=tolerance, atol=tolerance)
