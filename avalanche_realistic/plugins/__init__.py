"""Methods, as plugins for Avalanche's ``Naive``."""

from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.base import MethodPlugin
from avalanche_realistic.plugins.checkpoint import load_state, save_state
from avalanche_realistic.plugins.finetune import FinetunePlugin
from avalanche_realistic.plugins.joint import JointPlugin
from avalanche_realistic.plugins.ncm import NCMPlugin
from avalanche_realistic.plugins.ranpac import RanPACPlugin
from avalanche_realistic.plugins.schedule import SchedulePlugin

__all__ = [
    "FinetunePlugin",
    "JointPlugin",
    "MethodPlugin",
    "NCMPlugin",
    "RanPACPlugin",
    "SchedulePlugin",
    "Transforms",
    "load_state",
    "save_state",
]
