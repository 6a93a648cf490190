"""All that describes one run. This module loads no tensor library, so help stays fast."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from avalanche_realistic.messages import require_at_least

ONLINE_BATCH_SIZE = 10
Plain = dict[str, Any]  # what a JSON or YAML file holds
TEXT_OPTIONS = {"template"}  # a prompt is never YAML, which would take its {} for a dictionary


@dataclass
class Settings:
    """One run. Unset values come from the recipe, then from the method's defaults.

    :param method: A name from `list`, or your own plugin as package.module:Class.
    :param addons: Add-ons to run beside the method, such as --with rehearsal alignment.
    :param label: What reports call this run. By default, the method's name.
    :param data: Data sets: names from `list`, image folders, or .npz, Parquet or CSV files.
    :param setting: How classes are grouped into tasks.
    :param experiences: The number of tasks.
    :param stop_after: Learn only the first so many tasks.
    :param backbone: A model of timm, open_clip or transformers, a small network from `list`, or
        your own as module:function.
    :param pretrained: Whether to load the backbone's weights.
    :param weights: A file of weights for the backbone, in place of its own.
    :param image_size: The side of the backbone's input, in pixels.
    :param epochs: Passes over each task.
    :param batch_size: Images in a training step.
    :param drop_last: Leave out each epoch's last batch if it is not full.
    :param per_class: TRAIN,TEST: keep the first so many images of each class.
    :param online: One pass in batches of 10, with the method in its single-pass form.
    :param memory_budget: Size the method to hold at most so many MB after every task.
    :param compute_budget: End a task's training once it has spent so many FLOPs, such as 1e12.
    :param precision: The number format of the backbone's passes. Statistics keep full precision.
    :param seed: The seed of the class order, the initial weights and the batches.
    :param benchmark: More arguments of make_benchmark, such as --benchmark.first_task 50.
    :param options: The plugin's arguments, such as --options.ridge 1e4. See `list METHOD`.
    :param optimizer: The name of a torch optimizer and its arguments, such as --optimizer.lr 0.01.
    :param schedule: SchedulePlugin's arguments, or PatiencePlugin's with --schedule.shape patience.
    :param evaluate: Whether to evaluate after each task, or only after the final one.
    :param evaluate_every: Measure anytime accuracy every so many training images.
    :param evaluate_on: Evaluate on the test images or, to choose settings, on validation images.
    :param reference: The folder of a `joint` run on the same tasks, to report intransigence.
    :param published: A recipe's published scores and their source.
    :param as_published: Add what a recipe's published score needs, which is usually a leak.
    :param eval_batch_size: Images in an evaluation step.
    :param device: By default CUDA, else MPS, else the CPU.
    :param compile: Use torch.compile on the backbone.
    :param gradient_checkpointing: Save memory by computing each transformer block twice.
    :param count_flops: Count the FLOPs, which takes a few passes. A search's trials do not.
    :param workers: Processes that load images. By default, enough to keep a GPU busy.
    :param threads: The CPU threads of one run. By default all, divided among a sweep's jobs.
    :param root: The folder in which named data sets are kept.
    :param download: Download named data sets that are missing.
    :param cache: The folder for frozen features. By default, the user's cache folder.
    :param checkpoint_every: The least seconds between checkpoints within a task.
    :param wandb: Log to this Weights & Biases project.
    :param wandb_group: The run's group in that project. A sweep's runs share one by default.
    :param out: The folder for the result. By default a new one under runs/.
    :param request: The recipe and the values that these settings were resolved from.
    """

    method: str = ""
    addons: Plain = field(default_factory=dict)
    label: str | None = None
    data: list[str] = field(default_factory=list)
    setting: Literal[
        "traditional", "cross_domain", "category_randomized", "domain_incremental", "blurry"
    ] = "traditional"
    experiences: int | None = None
    stop_after: int | None = None
    backbone: str = "vit_base_patch16_224.augreg_in21k"
    pretrained: bool = True
    weights: str | None = None
    image_size: int | None = None
    epochs: int = 1
    batch_size: int = 32
    drop_last: bool = False
    per_class: tuple[int, int] | None = None
    online: bool = False
    memory_budget: float | None = None
    compute_budget: float | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    seed: int = 0
    benchmark: Plain = field(default_factory=dict)
    options: Plain = field(default_factory=dict)
    optimizer: Plain = field(default_factory=lambda: {"name": "Adam", "lr": 1e-3})
    schedule: Plain = field(default_factory=lambda: {"shape": "constant"})
    evaluate: Literal["each", "final"] = "each"
    evaluate_every: int | None = None
    evaluate_on: Literal["test", "valid"] = "test"
    reference: str | None = None
    published: Plain = field(default_factory=dict)
    as_published: bool = False
    eval_batch_size: int = 64
    device: str | None = None
    compile: bool = False
    gradient_checkpointing: bool = False
    count_flops: bool = True
    workers: int | None = None
    threads: int | None = None
    root: str | None = None
    download: bool = False
    cache: str | None = None
    checkpoint_every: float = 300.0
    wandb: str | None = None
    wandb_group: str | None = None
    out: str | None = None
    request: Plain = field(default_factory=dict, compare=False, repr=False)

    @property
    def name(self) -> str:
        """The name that tables and figures show."""
        return name_of(vars(self))

    def as_plain(self) -> Plain:
        """Return the settings as ``result.json`` records them."""
        return json.loads(json.dumps({k: v for k, v in asdict(self).items() if k != "request"}))

    def check(self) -> None:
        """Refuse values that no run can have."""
        if not self.data:
            raise ValueError("A run needs --data, such as --data digits. `list` shows the names.")
        counts = ["experiences", "image_size", "epochs", "batch_size", "eval_batch_size"]
        counts += ["stop_after", "threads", "evaluate_every"]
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


def name_of(settings: Plain) -> str:
    """Name a run for tables and figures, from its settings as plain values."""
    return settings["label"] or " + ".join([settings["method"], *settings.get("addons", ())])


def nested(point: Plain) -> Plain:
    """Turn dotted keys into nested settings.

    >>> nested({"optimizer.lr": 0.1, "epochs": 2})
    {'optimizer': {'lr': 0.1}, 'epochs': 2}
    """
    values: Plain = {}
    for key, value in point.items():
        *path, last = key.split(".")
        place = values
        for step in path:
            place = place.setdefault(step, {})
            if not isinstance(place, dict):
                raise ValueError(f"{step} is given both as a whole and in the part {key}.")
        place[last] = value
    return values
