"""Methods, as plugins for Avalanche's ``Naive``."""

from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.base import MethodPlugin
from avalanche_realistic.plugins.checkpoint import load_state, save_state
from avalanche_realistic.plugins.coda_prompt import CodaPromptPlugin
from avalanche_realistic.plugins.dualprompt import DualPromptPlugin
from avalanche_realistic.plugins.finetune import FinetunePlugin
from avalanche_realistic.plugins.inflora import InfLoRAPlugin
from avalanche_realistic.plugins.joint import JointPlugin
from avalanche_realistic.plugins.l2p import L2PPlugin
from avalanche_realistic.plugins.ncm import NCMPlugin
from avalanche_realistic.plugins.ranpac import RanPACPlugin
from avalanche_realistic.plugins.schedule import SchedulePlugin
from avalanche_realistic.plugins.sd_lora import SDLoRAPlugin

__all__ = [
    "CodaPromptPlugin",
    "DualPromptPlugin",
    "FinetunePlugin",
    "InfLoRAPlugin",
    "JointPlugin",
    "L2PPlugin",
    "MethodPlugin",
    "NCMPlugin",
    "RanPACPlugin",
    "SDLoRAPlugin",
    "SchedulePlugin",
    "Transforms",
    "load_state",
    "save_state",
]
