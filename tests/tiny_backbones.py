"""Tiny random models of each family of backbones, in memory and as their libraries save them."""

import json
from pathlib import Path

import open_clip
import timm
import torch
from helpers import NAMES
from safetensors.torch import save_file

SHAPE = {"img_size": 16, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
EVAS = {
    "eva": ("eva_large_patch14_196", {}),
    "eva02": ("eva02_tiny_patch14_224", {}),
    "unfused": ("eva02_base_patch16_clip_224", {}),
    "post norm": ("eva02_enormous_patch14_clip_224", {}),
    "dinov3": ("vit_small_patch16_dinov3", {}),
    "dinov3 token": ("vit_small_patch16_dinov3_qkvb", {"global_pool": "token"}),
    "perception": ("vit_pe_core_tiny_patch16_384", {}),
    "mixed": ("vit_small_patch16_rope_mixed_224", {}),
    "grouped": ("vit_pe_core_tiny_patch16_384", {"num_kv_heads": 1, "qkv_fused": False}),
}


def scrambled(model):
    """Biases and layer scales start at or near zero, where they would hide a fault."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def tiny_eva(kind):
    torch.manual_seed(0)
    name, options = EVAS[kind]
    return scrambled(timm.create_model(name, num_classes=0, **SHAPE, **options))


def save_timm(folder, seed=0):
    torch.manual_seed(seed)
    model = scrambled(timm.create_model("vit_tiny_patch16_224", num_classes=0, **SHAPE))
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": SHAPE}
    known = {key: model.pretrained_cfg[key] for key in ("mean", "std", "fixed_input_size")}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config | {"pretrained_cfg": known}))
    save_file(model.state_dict(), Path(folder, "model.safetensors"))
    return model


def save_siglip(folder):
    """A model with SigLIP's structure, and a vocabulary of its own."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<unk>", "a", "photo", "of", "good", "bad", *NAMES]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    config = open_clip.get_model_config("ViT-B-16-SigLIP") | {"embed_dim": 32}
    config["vision_cfg"] |= {"image_size": 16, "timm_model_kwargs": SHAPE}
    config["text_cfg"] |= {"vocab_size": len(words), "context_length": 8}
    config["text_cfg"] |= {"width": 16, "heads": 2, "layers": 2}
    pixels = {"mean": [0.5] * 3, "std": [0.5] * 3}
    content = json.dumps({"model_cfg": config, "preprocess_cfg": pixels})
    Path(folder, "open_clip_config.json").write_text(content)
    model = scrambled(open_clip.create_model(f"local-dir:{folder}"))
    save_file(model.state_dict(), Path(folder, "open_clip_model.safetensors"))
    return model


def tiny_transformers(kind):
    """A model, and a function that gives its features as its library's users take them."""
    import transformers as hf

    torch.manual_seed(0)
    text = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text |= {"intermediate_size": 32}
    vit = text | {"image_size": 16, "patch_size": 8}
    cnn = {"hidden_sizes": [8, 16], "depths": [1, 1]}

    def pooled(images):
        return model(images).pooler_output.flatten(1)

    def class_token(images):
        return model.base_model(images).last_hidden_state[:, 0]

    def class_and_mean(images):
        tokens = model.dinov2(images).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    def unmasked(images):
        twin = hf.ViTMAEModel(hf.ViTMAEConfig(**vit, mask_ratio=0.0)).eval()
        twin.load_state_dict(model.state_dict())
        return twin(images).last_hidden_state[:, 0]

    match kind:
        case "vit":
            model, expected = hf.ViTModel(hf.ViTConfig(**vit)), class_token
        case "vit classifier":
            model, expected = hf.ViTForImageClassification(hf.ViTConfig(**vit)), class_token
        case "dinov2":
            model, expected = hf.Dinov2Model(hf.Dinov2Config(**vit)), pooled
        case "dinov2 classifier":
            model, expected = (
                hf.Dinov2ForImageClassification(hf.Dinov2Config(**vit)),
                class_and_mean,
            )
        case "registers":
            model, expected = (
                hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**vit)),
                pooled,
            )
        case "convnext":
            model, expected = hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, **cnn)), pooled
        case "resnet classifier":
            model = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, **cnn))
            expected = lambda images: model.resnet(images).pooler_output.flatten(1)  # noqa: E731
        case "swin":
            shape = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}
            model, expected = hf.SwinModel(hf.SwinConfig(image_size=16, **shape)), pooled
        case "clip":
            model = hf.CLIPModel(
                hf.CLIPConfig(text_config=text, vision_config=vit, projection_dim=8)
            )
            expected = lambda x: model.visual_projection(model.vision_model(x).pooler_output)  # noqa: E731
        case "mae":
            model, expected = hf.ViTMAEModel(hf.ViTMAEConfig(**vit)), unmasked
    return scrambled(model), expected
