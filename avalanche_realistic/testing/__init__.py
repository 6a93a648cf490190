"""Tests to run on a method of your own, and the tiny networks and easy data that they use."""

from avalanche_realistic.testing.contract import MethodContract
from avalanche_realistic.testing.networks import tiny_clip, tiny_cnn, tiny_vit

__all__ = ["MethodContract", "tiny_clip", "tiny_cnn", "tiny_vit"]
