"""All that describes one run. This module loads no tensor library, so help stays fast."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from avalanche_realistic.messages import require_at_least

ONLINE_BATCH_SIZE = 10


@dataclass
class Settings:
    """One run. Unset values come from the recipe, then from the method's defaults.

    :param method: A name from `list`, or your own plugin as package.module:Class.
    :param label: What reports call this run. By default, the method's name.
    :param data: Sources: names from `list`, .npz files, or folders with train/ and test/.
    :param setting: How classes are grouped into tasks.
    :param experiences: The number of tasks.
    :param backbone: A timm model with its weights' tag, or a small network from `list`.
    :param pretrained: Whether to load the backbone's weights.
    :param image_size: The side of the backbone's input, in pixels.
    :param epochs: Passes over each task.
    :param batch_size: Images in a training step.
    :param per_class: TRAIN,TEST: keep the first so many images of each class.
    :param online: One pass in batches of 10, with the method in its single-pass form.
    :param memory_budget: Size the method to hold at most so many MB after every task.
    :param compute_budget: End a task's training once it has spent so many FLOPs, such as 1e12.
    :param precision: Of the backbone's passes. Statistics and solves keep full precision.
    :param seed: For the class order, the initial weights and the batches.
    :param benchmark: More arguments of make_benchmark, such as --benchmark.first_task 50.
    :param options: The plugin's arguments, such as --options.ridge 1e4. See `list METHOD`.
    :param optimizer: The name of a torch optimizer and its arguments, such as --optimizer.lr 0.01.
    :param schedule: SchedulePlugin's arguments, or PatiencePlugin's with --schedule.shape patience.
    :param evaluate: After each task, or only after the final one.
    :param evaluate_on: The test images, or the validation images, to choose settings on.
    :param reference: The folder of a `joint` run on the same tasks, to report intransigence.
    :param published: A recipe's published scores and their source.
    :param eval_batch_size: Images in an evaluation step.
    :param device: By default CUDA, else MPS, else the CPU.
    :param compile: Use torch.compile on the backbone.
    :param gradient_checkpointing: Save memory by computing each transformer block twice.
    :param workers: Processes that load images.
    :param root: Where named sources are kept.
    :param download: Fetch named sources that are missing.
    :param cache: The folder for frozen features. By default, the user's cache folder.
    :param checkpoint_every: The least seconds between checkpoints within a task.
    :param wandb: Log to this Weights & Biases project.
    :param out: The folder for the result. By default a new one under runs/.
    """

    method: str = ""
    label: str | None = None
    data: list[str] = field(default_factory=list)
    setting: Literal["traditional", "cross_domain", "category_randomized"] = "traditional"
    experiences: int | None = None
    backbone: str = "vit_base_patch16_224.augreg_in21k"
    pretrained: bool = True
    image_size: int | None = None
    epochs: int = 1
    batch_size: int = 32
    per_class: tuple[int, int] | None = None
    online: bool = False
    memory_budget: float | None = None
    compute_budget: float | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    seed: int = 0
    benchmark: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=lambda: {"name": "Adam", "lr": 1e-3})
    schedule: dict[str, Any] = field(default_factory=lambda: {"shape": "constant"})
    evaluate: Literal["each", "final"] = "each"
    evaluate_on: Literal["test", "valid"] = "test"
    reference: str | None = None
    published: dict[str, Any] = field(default_factory=dict)
    eval_batch_size: int = 64
    device: str | None = None
    compile: bool = False
    gradient_checkpointing: bool = False
    workers: int = 0
    root: str | None = None
    download: bool = False
    cache: str | None = None
    checkpoint_every: float = 300.0
    wandb: str | None = None
    out: str | None = None

    @property
    def name(self) -> str:
        return self.label or self.method

    def check(self) -> None:
        if not self.data:
            raise ValueError("A run needs --data, such as --data digits. `list` shows the names.")
        counts = ("experiences", "image_size", "epochs", "batch_size", "eval_batch_size")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        require_at_least(
            0,
            seed=self.seed,
            workers=self.workers,
            memory_budget=self.memory_budget,
            compute_budget=self.compute_budget,
        )
        if self.online and (self.epochs, self.batch_size) != (1, ONLINE_BATCH_SIZE):
            raise ValueError(
                f"An online run is 1 epoch in batches of {ONLINE_BATCH_SIZE}, not {self.epochs} "
                f"in batches of {self.batch_size}. Drop --online, or --epochs and --batch-size."
            )


# Where and how a run executes, or is reported. A change in these leaves it the same run.
INCIDENTAL = (
    *("reference", "published", "eval_batch_size", "device", "workers"),
    *("compile", "gradient_checkpointing"),
    *("root", "download", "cache", "checkpoint_every", "wandb", "out"),
)


def identity(settings: Settings) -> dict[str, Any]:
    """The settings that decide the result, as JSON gives them back."""
    return json.loads(
        json.dumps({k: v for k, v in asdict(settings).items() if k not in INCIDENTAL})
    )
