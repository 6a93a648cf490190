"""What InfLoRA and SD-LoRA do alike."""

from os import PathLike

from avalanche_realistic.plugins.base import MethodPlugin


class LowRankPlugin(MethodPlugin):
    def save_adapter(self, folder: str | PathLike[str]) -> None:
        """Export what has been learned as a standard peft adapter for the pretrained backbone."""
        if self.model is None:
            raise ValueError("There is no adapter to save before the first experience.")
        self.model.save_adapter(folder)
