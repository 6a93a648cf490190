"""What InfLoRA and SD-LoRA do alike."""

from os import PathLike

from torch import nn

from avalanche_realistic.plugins.adapters.low_rank import require_low_rank_target
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan


class LowRankPlugin(MethodPlugin):
    several_processes = True
    size_option = "rank"

    def check_backbone(self, backbone: nn.Module) -> None:
        require_low_rank_target(backbone, type(self).__name__)

    def sizes(self, plan: Plan) -> range:
        return range(1, plan.width + 1)

    def save_adapter(self, folder: str | PathLike[str]) -> None:
        """Export what has been learned as a standard peft adapter for the pretrained backbone."""
        if self.model is None:
            raise ValueError("There is no adapter to save before the first experience.")
        self.model.save_adapter(folder)
