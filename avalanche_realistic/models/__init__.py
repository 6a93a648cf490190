"""Backbones, heads and what methods add to them. Only this package knows timm and open_clip."""
