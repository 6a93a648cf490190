"""The small networks that papers train from scratch. Each gives features, and has no head."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbones.base import InputSpec

_CIFAR_RESNET = InputSpec(None, 3, (0.5071, 0.4866, 0.4409), (0.2009, 0.1984, 0.2023))


class ChannelsLast(nn.Module):
    """Convolutions, norms and pooling all run fastest in this memory layout."""

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)


class Dropout(nn.Dropout):
    """Draws four 16-bit numbers at a time on the CPU, where torch's takes a fifth of a step."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and 0 < self.p < 1):
            return super().forward(input)
        words = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.int16)[: input.numel()] >= round((self.p - 0.5) * 2**16)
        mask = torch.empty_like(input)  # in the input's memory layout
        mask.as_strided([input.numel()], [1]).copy_(kept).div_(1 - self.p)
        return input * mask


class AlexNet5(nn.Sequential):
    """The five-layer AlexNet of GPM (Saha et al., ICLR 2021), for images of 32 x 32."""

    num_features = 2048
    input_spec = InputSpec(
        (32, 32), 3, (125.3 / 255, 123.0 / 255, 113.9 / 255), (63.0 / 255, 62.1 / 255, 66.7 / 255)
    )

    def __init__(self) -> None:
        layers: list[nn.Module] = [ChannelsLast()]
        for before, after, kernel, drop in ((3, 64, 4, 0.2), (64, 128, 3, 0.2), (128, 256, 2, 0.5)):
            layers += [nn.Conv2d(before, after, kernel, bias=False), nn.BatchNorm2d(after)]
            # The ReLU commutes with dropout and pooling, and has a quarter of the work after them.
            layers += [Dropout(drop), nn.MaxPool2d(2), nn.ReLU()]
        layers.append(nn.Flatten())
        for before in (1024, 2048):
            layers += [nn.Linear(before, 2048, bias=False), nn.BatchNorm1d(2048)]
            layers += [nn.ReLU(), Dropout(0.5)]
        super().__init__(*layers)


class MLP(nn.Sequential):
    """The bias-free network of permuted MNIST, for grey images of 28 x 28."""

    input_spec = InputSpec((28, 28), 1, (0.1307,), (0.3081,))

    def __init__(self, widths: Sequence[int] = (100, 100)) -> None:
        super().__init__(nn.Flatten())
        for before, after in zip((784, *widths), widths, strict=False):
            self.extend([nn.Linear(before, after, bias=False), nn.ReLU()])
        self.num_features = widths[-1]


def _conv_norm(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(after))


class BasicBlock(nn.Module):
    """A residual block of two convolutions, as in ResNet-18."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _conv_norm(before, after, 3, stride), _conv_norm(after, after, 3)
        same = before == after and stride == 1
        self.shortcut = nn.Identity() if same else _conv_norm(before, after, 1, stride)
        self.activation: nn.Module = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.second(self.first(x).relu_()).add_(self.shortcut(x)))


class ResNet(nn.Sequential):
    """A ResNet for small images (He et al., CVPR 2016): a 3 x 3 stem and no max-pooling.

    :param width: The channels of the first stage. Each further stage doubles them.
    :param last_relu: LUCIR drops the last ReLU, so that its features can be negative.
    """

    input_spec = _CIFAR_RESNET

    def __init__(self, width: int, stages: int, blocks: int, last_relu: bool = True) -> None:
        body, before = [], width
        for stage in range(stages):
            for block in range(blocks):
                body.append(BasicBlock(before, width << stage, 2 if stage and not block else 1))
                before = width << stage
        if not last_relu:
            body[-1].activation = nn.Identity()
        stem = ChannelsLast(), _conv_norm(3, width, 3), nn.ReLU(inplace=True)
        super().__init__(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.num_features = before


NETS: dict[str, Callable[[], nn.Module]] = {
    "mlp": MLP,
    "alexnet5": AlexNet5,
    "cifar_resnet32": partial(ResNet, 16, 3, 5),
    "cifar_resnet32_signed": partial(ResNet, 16, 3, 5, last_relu=False),
    "cifar_resnet18": partial(ResNet, 64, 4, 2),
    "cifar_resnet18_slim": partial(ResNet, 20, 4, 2),
}
