"""Methods, as plugins for Avalanche's ``Naive``."""

from avalanche_realistic.benchmarks.tasks import Task
from avalanche_realistic.models.execution import Execution
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.adapters.ease import EASEPlugin
from avalanche_realistic.plugins.adapters.inflora import InfLoRAPlugin
from avalanche_realistic.plugins.adapters.sd_lora import SDLoRAPlugin
from avalanche_realistic.plugins.addons.alignment import AlignmentPlugin
from avalanche_realistic.plugins.addons.rehearsal import RehearsalPlugin
from avalanche_realistic.plugins.aligned.mos import MOSPlugin
from avalanche_realistic.plugins.aligned.slca import SLCAPlugin
from avalanche_realistic.plugins.aligned.ssiat import SSIATPlugin
from avalanche_realistic.plugins.aligned.tuna import TUNAPlugin
from avalanche_realistic.plugins.clip.moe_adapter import MoEAdapterPlugin
from avalanche_realistic.plugins.clip.rapf import RAPFPlugin
from avalanche_realistic.plugins.clip.zero_shot import ZeroShotPlugin
from avalanche_realistic.plugins.core.checkpoint import load_state, save_state
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.patience import PatiencePlugin
from avalanche_realistic.plugins.core.schedule import SchedulePlugin
from avalanche_realistic.plugins.core.sizing import Plan, fit_to_budget
from avalanche_realistic.plugins.core.stream import Streams, UnsupportedStream
from avalanche_realistic.plugins.frozen.aper import APERPlugin
from avalanche_realistic.plugins.frozen.fecam import FeCAMPlugin
from avalanche_realistic.plugins.frozen.gaussian import GaussianPlugin
from avalanche_realistic.plugins.frozen.layup import LayUPPlugin
from avalanche_realistic.plugins.frozen.ncm import NCMPlugin
from avalanche_realistic.plugins.frozen.ranpac import RanPACPlugin
from avalanche_realistic.plugins.frozen.strata import StrataPlugin
from avalanche_realistic.plugins.projection.api import APIPlugin
from avalanche_realistic.plugins.projection.gpm import GPMPlugin
from avalanche_realistic.plugins.projection.trgp import TRGPPlugin
from avalanche_realistic.plugins.prompts.coda_prompt import CodaPromptPlugin
from avalanche_realistic.plugins.prompts.dualprompt import DualPromptPlugin
from avalanche_realistic.plugins.prompts.l2p import L2PPlugin
from avalanche_realistic.plugins.references.finetune import FinetunePlugin
from avalanche_realistic.plugins.references.joint import JointPlugin
from avalanche_realistic.plugins.references.task_models import TaskModelsPlugin
from avalanche_realistic.plugins.references.vae import VAEPlugin
from avalanche_realistic.plugins.regularization.ewc import EWCPlugin
from avalanche_realistic.plugins.regularization.lwf import LwFPlugin
from avalanche_realistic.plugins.replay.bic import BiCPlugin
from avalanche_realistic.plugins.replay.derpp import DERPlusPlusPlugin
from avalanche_realistic.plugins.replay.er import ERPlugin
from avalanche_realistic.plugins.replay.er_ace import ERACEPlugin
from avalanche_realistic.plugins.replay.er_aml import ERAMLPlugin
from avalanche_realistic.plugins.replay.icarl import ICaRLPlugin
from avalanche_realistic.plugins.replay.lucir import LUCIRPlugin
from avalanche_realistic.plugins.replay.ocm import OCMPlugin
from avalanche_realistic.plugins.replay.wa import WAPlugin

__all__ = [
    "APERPlugin",
    "APIPlugin",
    "AlignmentPlugin",
    "BiCPlugin",
    "CodaPromptPlugin",
    "DERPlusPlusPlugin",
    "DualPromptPlugin",
    "EASEPlugin",
    "ERACEPlugin",
    "ERAMLPlugin",
    "ERPlugin",
    "EWCPlugin",
    "Execution",
    "FeCAMPlugin",
    "FinetunePlugin",
    "GPMPlugin",
    "GaussianPlugin",
    "ICaRLPlugin",
    "InfLoRAPlugin",
    "JointPlugin",
    "L2PPlugin",
    "LUCIRPlugin",
    "LayUPPlugin",
    "LwFPlugin",
    "MOSPlugin",
    "MethodPlugin",
    "MoEAdapterPlugin",
    "NCMPlugin",
    "OCMPlugin",
    "PatiencePlugin",
    "Plan",
    "RAPFPlugin",
    "RanPACPlugin",
    "RehearsalPlugin",
    "SDLoRAPlugin",
    "SLCAPlugin",
    "SSIATPlugin",
    "SchedulePlugin",
    "StrataPlugin",
    "Streams",
    "TRGPPlugin",
    "TUNAPlugin",
    "Task",
    "TaskModelsPlugin",
    "Transforms",
    "UnsupportedStream",
    "VAEPlugin",
    "WAPlugin",
    "ZeroShotPlugin",
    "fit_to_budget",
    "load_state",
    "save_state",
]
