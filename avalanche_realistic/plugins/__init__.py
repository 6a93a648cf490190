"""Methods, as plugins for Avalanche's ``Naive``."""

from avalanche_realistic.models.execution import Execution
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.api import APIPlugin
from avalanche_realistic.plugins.base import MethodPlugin
from avalanche_realistic.plugins.bic import BiCPlugin
from avalanche_realistic.plugins.checkpoint import load_state, save_state
from avalanche_realistic.plugins.coda_prompt import CodaPromptPlugin
from avalanche_realistic.plugins.dualprompt import DualPromptPlugin
from avalanche_realistic.plugins.er_ace import ERACEPlugin
from avalanche_realistic.plugins.er_aml import ERAMLPlugin
from avalanche_realistic.plugins.ewc import EWCPlugin
from avalanche_realistic.plugins.finetune import FinetunePlugin
from avalanche_realistic.plugins.gaussian import GaussianPlugin
from avalanche_realistic.plugins.gpm import GPMPlugin
from avalanche_realistic.plugins.icarl import ICaRLPlugin
from avalanche_realistic.plugins.inflora import InfLoRAPlugin
from avalanche_realistic.plugins.joint import JointPlugin
from avalanche_realistic.plugins.l2p import L2PPlugin
from avalanche_realistic.plugins.lucir import LUCIRPlugin
from avalanche_realistic.plugins.lwf import LwFPlugin
from avalanche_realistic.plugins.moe_adapter import MoEAdapterPlugin
from avalanche_realistic.plugins.ncm import NCMPlugin
from avalanche_realistic.plugins.ocm import OCMPlugin
from avalanche_realistic.plugins.patience import PatiencePlugin
from avalanche_realistic.plugins.ranpac import RanPACPlugin
from avalanche_realistic.plugins.rapf import RAPFPlugin
from avalanche_realistic.plugins.schedule import SchedulePlugin
from avalanche_realistic.plugins.sd_lora import SDLoRAPlugin
from avalanche_realistic.plugins.sizing import Plan, fit_to_budget
from avalanche_realistic.plugins.strata import StrataPlugin
from avalanche_realistic.plugins.task_models import TaskModelsPlugin
from avalanche_realistic.plugins.trgp import TRGPPlugin
from avalanche_realistic.plugins.wa import WAPlugin
from avalanche_realistic.plugins.zero_shot import ZeroShotPlugin

__all__ = [
    "APIPlugin",
    "BiCPlugin",
    "CodaPromptPlugin",
    "DualPromptPlugin",
    "ERACEPlugin",
    "ERAMLPlugin",
    "EWCPlugin",
    "Execution",
    "FinetunePlugin",
    "GPMPlugin",
    "GaussianPlugin",
    "ICaRLPlugin",
    "InfLoRAPlugin",
    "JointPlugin",
    "L2PPlugin",
    "LUCIRPlugin",
    "LwFPlugin",
    "MethodPlugin",
    "MoEAdapterPlugin",
    "NCMPlugin",
    "OCMPlugin",
    "PatiencePlugin",
    "Plan",
    "RAPFPlugin",
    "RanPACPlugin",
    "SDLoRAPlugin",
    "SchedulePlugin",
    "StrataPlugin",
    "TRGPPlugin",
    "TaskModelsPlugin",
    "Transforms",
    "WAPlugin",
    "ZeroShotPlugin",
    "fit_to_budget",
    "load_state",
    "save_state",
]
