"""Runs on a file of weights, on a user's own network, and on the backbones of version 0.2.0."""

import json
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import result, save_npz
from released import stand_ins
from safetensors.torch import save_file
from test_released import ARCHIVE, INDEX, assert_predicts_as_released
from tiny_backbones import save_timm

from avalanche_realistic.cli import main
from avalanche_realistic.experiments.loading import load_model


def run(flags):
    return main(f"run --method ncm --data m.npz --experiences 2 --device cpu {flags}".split())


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
    assert load_model("out").backbone.norm.bias.equal(tensors["norm.bias"])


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
