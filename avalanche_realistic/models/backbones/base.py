"""The one interface to a user's network, and its form for a plain ``nn.Module``."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

from torch import Tensor, nn

from avalanche_realistic.models.execution import Execution

_MOST_CONVOLUTIONS = 12
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class InputSpec:
    """Describes the images that a backbone expects.

    ``None`` stands for any size or number of channels, and for no normalisation.

    :param interpolation: How test images are resized, unless a method's transforms say otherwise.
    :param crop: Test images are resized to ``size / crop`` and then cropped, on the same terms.
    """

    size: tuple[int, int] | None = None
    channels: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    crop: float = 1.0


@dataclass
class BlockEdit:
    """Describes what a method adds to one transformer block, for one pass.

    :param prefix: A tensor of batch x 2p x width, which holds p extra keys and then p extra values.
    :param qkv: A function that gives the queries, keys and values, in place of the block's own
        projection.
    :param beside_mlp: A function, such as an adapter, that reads the tokens after attention. Its
        result is added to the block's output.
    """

    prefix: Tensor | None = None
    qkv: Callable[[Tensor], Sequence[Tensor]] | None = None
    beside_mlp: Callable[[Tensor], Tensor] | None = None


Edits = Mapping[int, BlockEdit]
# Takes a stage's index, its class token if it has one, and its map: batch x height x width x C.
Tap = Callable[[int, Tensor | None, Tensor], None]
Watcher = Callable[[int, Tensor], None]


class Stage(NamedTuple):
    """A layer whose output can be tapped, with its number of channels if that is known."""

    module: nn.Module
    channels: int | None = None


class Backbone:
    """Wraps a user's network as a feature extractor. It never changes the network.

    This class serves any ``nn.Module``. Subclasses know the families of pretrained networks.

    :ivar module: The user's network.
    :ivar execution: How its passes are carried out.
    """

    prefix_tokens = 0  # how many tokens of a transformer come before its patches
    has_blocks = False  # whether passes go block by block, and so can be edited and recomputed

    def __init__(self, module: nn.Module, execution: Execution | None = None) -> None:
        self.module, self.execution = module, execution or Execution()

    @property
    def description(self) -> str:
        """What an error message calls the network."""
        return type(self.module).__name__

    @property
    def image_encoder(self) -> nn.Module:
        """The part of the network that :meth:`features` depends on."""
        return self.module

    @property
    def recomputes(self) -> bool:
        """Whether gradient checkpointing is on, by our switch or by the network's own."""
        return self.execution.checkpointing or getattr(self.module, "grad_checkpointing", False)

    @property
    def channels(self) -> int | None:
        """The channels that the first convolution reads."""
        convolutions = (m for m in self.module.modules() if isinstance(m, nn.Conv2d))
        return next((layer.in_channels for layer in convolutions), None)

    @property
    def input_spec(self) -> InputSpec:
        """The size, channels and normalisation of the images that it was pretrained on."""
        if isinstance(stated := getattr(self.module, "input_spec", None), InputSpec):
            return stated
        if type(self.module).__module__.startswith("torchvision.") and self.channels == 3:
            return InputSpec(None, 3, IMAGENET_MEAN, IMAGENET_STD)
        return InputSpec(channels=self.channels)

    @cached_property
    def own_heads(self) -> list[nn.Module]:
        """The classifiers that the network came with, which methods leave unused."""
        *_, last = self.module.modules()
        return [last] if isinstance(last, nn.Linear) else []

    @property
    def width(self) -> int:
        """The number of features of an image."""
        if self.own_heads and isinstance(head := self.own_heads[0], nn.Linear):
            return head.in_features
        if isinstance(stated := getattr(self.module, "num_features", None), int):
            return stated
        layers = [m for m in self.module.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        if not layers:
            raise ValueError(
                f"Cannot tell how many features {self.description} gives. "
                "Set its attribute num_features, or use a timm model."
            )
        return len(layers[-1].weight)

    @cached_property
    def stages(self) -> list[Stage]:
        """The network's ``blocks``, or else evenly spaced convolutions."""
        encoder = self.image_encoder
        if isinstance(blocks := getattr(encoder, "blocks", None), nn.Sequential | nn.ModuleList):
            return [Stage(block) for block in blocks]
        layers = [Stage(m, m.out_channels) for m in encoder.modules() if isinstance(m, nn.Conv2d)]
        return layers[:: math.ceil(len(layers) / _MOST_CONVOLUTIONS) or 1]

    @property
    def depth(self) -> int:
        """The number of stages, which in a transformer are its blocks."""
        return len(self.stages)

    def features(
        self, images: Tensor, edits: Edits | None = None, tap: Tap | None = None
    ) -> Tensor:
        """Return one row for each prepared image: what the network's own classifier would read.

        :param edits: Additions to transformer blocks, by the block's index.
        :param tap: A function that is shown the output of every stage but the last.
        """
        watch = tap and partial(self._tap, tap, images.shape[-2] / images.shape[-1])
        if self.has_blocks:
            return self.execution.in_precision(self._through_blocks, images, edits or {}, watch)
        if edits:
            raise ValueError(f"Only a vision transformer takes edits, not {self.description}.")
        with ExitStack() as hooks:
            for index, stage in enumerate(self.stages if watch else ()):
                hook = partial(_watching_hook, watch, index)  # type: ignore[arg-type]
                hooks.enter_context(stage.module.register_forward_hook(hook))
            return self.execution.in_precision(self._whole, images)

    def _through_blocks(self, images: Tensor, edits: Edits, watch: Watcher | None) -> Tensor:
        raise NotImplementedError

    def _whole(self, images: Tensor) -> Tensor:
        if not self.own_heads:
            return self.execution.compiled(_outputs)(self.module, images)
        return input_of(self.own_heads[0], partial(self.module, images))

    def _tap(self, tap: Tap, aspect: float, index: int, output: Tensor) -> None:
        if index >= self.depth - 1:
            return
        if output.ndim == 4:
            channels = self.stages[index].channels
            channels_last = output.shape[3] == channels and output.shape[1] != channels
            tap(index, None, output if channels_last else output.permute(0, 2, 3, 1))
            return
        # Patches go into the grid that is most like the image's shape.
        first, count = self.prefix_tokens, output.shape[1] - self.prefix_tokens
        heights = (height for height in range(1, count + 1) if count % height == 0)
        height = min(heights, key=lambda height: abs(math.log(height**2 / count / aspect)))
        tap(index, output[:, 0] if first else None, output[:, first:].unflatten(1, (height, -1)))


def input_of(layer: nn.Module, run: Callable[[], object]) -> Tensor:
    """Return what the layer reads when ``run`` last calls it."""
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        run()
    return inputs[-1]


def _outputs(module: nn.Module, images: Tensor) -> Tensor:
    return module(images).flatten(1)


def _watching_hook(
    watch: Watcher, index: int, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor]
) -> None:
    watch(index, output if isinstance(output, Tensor) else output[0])
