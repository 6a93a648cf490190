"""Opening the checkpoints of earlier format versions."""

from functools import partial
from typing import Any, TypedDict

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from avalanche_realistic.benchmarks.tasks import known_task
from avalanche_realistic.evaluation.metrics import Measured
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.state.declarations import decode_bookkeeping, encode_bookkeeping

Checkpoint = TypedDict(
    "Checkpoint",
    {
        "version": int,
        "method": str,
        "backbone": str,  # the checksum of its frozen weights
        "clock": dict[str, int],
        "tensors": dict[str, Tensor],
        "task state": dict[str, dict[str, object]],
        "metrics": list[Measured],
        "extra": object,
        "in progress": dict[str, dict[str, Any]],  # version 1's task state
    },
    total=False,
)


def _renamed(name: str) -> str:
    name = name.replace("model.guards.", "model.projectors.")
    return name.replace("model.tuning_head.", "model.temporary.0.")


def _was_normalised(model: Classifier, as_pretrained: bool) -> bool:
    """Whether version 1 gave this backbone the normalisation that it gets now."""
    backbone, spec = model.backbone, model.encoder.input_spec
    if hasattr(backbone, "input_spec"):
        return True
    taken_for_googles = isinstance(backbone, VisionTransformer) and spec.mean == spec.std
    is_torchvisions = type(backbone).__module__.startswith("torchvision.")
    return spec.channels == 3 and not is_torchvisions and (as_pretrained or not taken_for_googles)


def _change(tensors: dict[str, Tensor], module: str, **values: object) -> dict[str, Any]:
    """Set some of a module's bookkeeping, and return all of it as it was."""
    key = f"{module}._extra_state"
    before = decode_bookkeeping(tensors[key]) if key in tensors else {}
    tensors[key] = encode_bookkeeping(before | values)
    return before


def from_version_1(state: Checkpoint, model: Classifier) -> Checkpoint:
    """Convert a checkpoint to today's form, in which it predicts and trains on as before."""
    tensors: dict[str, Tensor] = {_renamed(name): t for name, t in state["tensors"].items()}
    change = partial(_change, tensors)
    as_pretrained = change("model", paper_start=True, pass_per_task=False).get(
        "as_pretrained", False
    )
    raw = change("model.prepare")["raw"]
    if raw is not None:
        change("model.prepare", scale=1, checks_range=raw)
    if not _was_normalised(model, as_pretrained):
        change("model.prepare", mean=None, std=None)

    extra = state.get("extra")  # a run's folder keeps its metrics there
    metrics = extra.get("record", {}).get("metrics") if isinstance(extra, dict) else None
    classes = dict(metrics["classes"]) if metrics else {}
    records = [known_task(p, classes.get(p, [])) for p in change("method").get("trained", [])]
    if "in progress" not in state:  # otherwise the task has begun anew, and is being followed
        change("method.stream.tasks", records=records)
        return state | {
            "task state": {},
            "metrics": [metrics] if metrics else [],
            "tensors": tensors,
        }
    return state | {"task state": _task_state(state, tensors), "tensors": tensors}


def from_version_2(state: Checkpoint, learner: nn.Module) -> Checkpoint:
    """Give an adapting Strata's means the errors of zero that version 2 took them to have."""
    tensors = dict(state["tensors"])
    errors = learner.state_dict().get("model.head.errors")
    if errors is not None and "model.head.pairs" in tensors:
        classes = len(tensors["model.head.counts"])
        tensors["model.head.errors"] = errors.new_zeros(classes, errors.shape[1])
    return state | {"tensors": tensors}


def from_version_3(state: Checkpoint) -> Checkpoint:
    """Let an adapting Strata keep the whole adapter and the larger ridge that it began with."""
    tensors = dict(state["tensors"])
    if "model.head.pairs" in tensors:
        _change(tensors, "method.learner", strength=1.0)
        _change(tensors, "model.head", least_ridge=0.5)
    return state | {"tensors": tensors}


def _task_state(state: Checkpoint, tensors: dict[str, Tensor]) -> dict[str, dict[str, object]]:
    """What a checkpoint between two epochs held of its task. Stored images go into ``tensors``."""
    values = {}
    for owner, held in state["in progress"].items():
        path = "method" if owner == state["method"] else owner.replace("state.", "method.", 1)
        own = {name.lstrip("_"): value for name, value in held.items() if name != "derived"}
        for place, arrived in enumerate(own.pop("arrivals", {}).values()):
            tensors |= {f"method.arrivals.{place}.{name}": t for name, t in arrived.items()}
        if "squares" in own:
            own["steps"] = state["clock"]["train_exp_iterations"]
        if "sums" in own:  # of [f 1]ᵀ[f 1], for each class
            own["unsettled"] = {
                label: (
                    int(n := s[-1, -1]),
                    s[-1, :-1] / n,
                    s[:-1, :-1] - s[-1, :-1].outer(s[-1, :-1]) / n,
                )
                for label, s in own.pop("sums").items()
            }
        values[_renamed(path)] = own
    return values
