"""Runs on a file of weights, on a user's own network, and on the backbones of version 0.2.0."""

import json
import sys
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import probe_images, result, save_npz
from released import stand_ins
from safetensors.torch import save_file
from test_released import ARCHIVE, INDEX, assert_predicts_as_released
from tiny_backbones import save_timm

from avalanche_realistic.cli import main
from avalanche_realistic.experiments.loading import load_model

SOURCE = """
import torch
from torch import nn

def build():
    net = nn.Sequential(nn.Conv2d(3, 4, 4), nn.Tanh(), nn.Conv2d(4, 8, 13), nn.Flatten())
    net[0].load_state_dict(torch.load("first.pt"))
    return net

def wide(width):
    pass

def pair():
    return build(), None
"""


def run(flags):
    return main(f"run --method ncm --data m.npz --experiences 2 --device cpu {flags}".split())


@pytest.fixture
def write_module(monkeypatch):
    """Writes the user's module, which is then imported anew."""
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    save_npz("m.npz", train=3)
    torch.save(torch.nn.Conv2d(3, 4, 4).state_dict(), "first.pt")

    def write(source=SOURCE):
        sys.modules.pop("own_net", None)
        Path("own_net.py").write_text(source)

    write()
    yield write
    sys.modules.pop("own_net", None)


@pytest.mark.filterwarnings("ignore:.*does not say how its images")
@pytest.mark.parametrize("changed", ["norm.bias", "pos_embed"])
def test_a_file_of_weights_counts_by_its_content(changed, capsys):
    save_npz("m.npz", train=3)
    tensors = save_timm("saved").state_dict()
    save_file(tensors, "a.safetensors")
    torch.save({"state_dict": tensors}, "b.pth")
    flags = "--backbone local-dir:saved --image-size 24 --out out --weights"
    assert run(f"{flags} a.safetensors") == run(f"{flags} b.pth") == 0
    torch.save(tensors | {changed: tensors[changed] + 1}, "b.pth")
    assert run(f"{flags} b.pth") == 2 and "weights changed" in capsys.readouterr().err
    assert result("out")["settings"]["weights"] == str(Path("a.safetensors").absolute())
    assert load_model("out").backbone.norm.bias.equal(tensors["norm.bias"])


def test_a_run_on_a_transformers_model_keeps_its_model():
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 16}
    ViTModel(ViTConfig(**shape, patch_size=8)).save_pretrained("saved")
    ViTImageProcessor(size=16).save_pretrained("saved")
    save_npz("m.npz", train=3)
    assert run("--backbone saved --out out") == 0
    assert result("out")["memory"]["by_kind"]["other"] == 0
    assert load_model("out")(probe_images(1)).argmax(1).tolist() == list(range(8))


def test_a_users_function_counts_by_its_code_and_its_given_weights(write_module, capsys):
    flags = "--backbone own_net:build --out"
    assert run(f"{flags} a") == run(f"{flags} b --seed 1") == 0
    assert result("a")["identity"]["weights"] == result("b")["identity"]["weights"]
    write_module(SOURCE + "# a comment\n")
    assert run(f"{flags} a") == 0
    write_module(SOURCE.replace("Tanh", "ReLU"))
    assert run(f"{flags} a") == 2 and "code changed" in capsys.readouterr().err
    write_module()
    torch.save(torch.nn.Conv2d(3, 4, 4).state_dict(), "first.pt")
    assert run(f"{flags} a") == 2 and "weights changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wide", "missing a required argument"),
        ("pair", "gave <class 'tuple'>"),
        ("x", "Cannot import"),
    ],
)
def test_a_function_that_gives_no_network_is_refused(name, message, write_module, capsys):
    assert run(f"--backbone own_net:{name}") == 2 and message in capsys.readouterr().err


def test_no_stored_file_makes_us_import_a_backbone(write_module):
    assert run("--backbone own_net:build --out a") == run("--backbone mlp --out b") == 0
    write_module()
    assert main(["report", "a"]) == 0
    with pytest.raises(ValueError, match="names the code own_net:build"):
        load_model("a")
    record = json.loads(Path("b/run.json").read_text())
    record["identity"]["version"] = "0.2.5"
    record["identity"]["settings"]["backbone"] = "own_net:build"
    Path("b/run.json").write_text(json.dumps(record))
    assert run("--backbone mlp --out b") == 2
    assert "own_net" not in sys.modules


def check_released_run(name, **settings):
    """Rename the backbone in folders of 0.2.0, to one for which it built the very same network."""
    ARCHIVE.extractall(members=[n for n in ARCHIVE.namelist() if n.startswith(f"{name}/")])
    for path in Path(name).glob("*/r*.json"):
        record = json.loads(path.read_text())
        record["identity" if path.name == "run.json" else "settings"] |= settings
        path.write_text(json.dumps(record))
    assert_predicts_as_released(f"{name}/finished", name, 1e-4)
    stand_ins.save_data("data.npz")
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    command = [*INDEX[name]["arguments"].split(), *flags, "--out", f"{name}/interrupted"]
    assert main(command) == main(command) == 0
    assert_predicts_as_released(f"{name}/interrupted", name, 2e-3)
    return result(f"{name}/interrupted")["settings"]


@pytest.mark.filterwarnings("ignore:.*kept no record")
def test_a_released_run_keeps_the_image_size_that_it_really_had():
    model = stand_ins.backbone("vit")
    save_timm("saved")
    config = json.loads(Path("saved/config.json").read_text())
    config["model_args"] |= {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 3}
    Path("saved/config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), "saved/model.safetensors")
    assert (
        check_released_run("ncm", backbone="local-dir:saved", image_size=16)["image_size"] is None
    )


def test_a_released_run_keeps_the_activation_that_it_really_had(monkeypatch):
    def create(architecture, tag, force_quick_gelu, **_):
        model = stand_ins.backbone("ViT")
        for block in model.visual.transformer.resblocks if force_quick_gelu else ():
            block.mlp.gelu = open_clip.transformer.QuickGELU()
        return model

    monkeypatch.setattr(open_clip, "create_model", create)
    settings = check_released_run("rapf", backbone="ViT-B-32.metaclip_400m")
    assert settings["backbone"] == "ViT-B-32.metaclip_400m+gelu"
