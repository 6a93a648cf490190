"""From Avalanche's experiences to tasks. No other module decides what a task is."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict

from avalanche.benchmarks import OnlineCLExperience
from xxhash import xxh3_64_hexdigest

from avalanche_realistic.benchmarks.experiences import (
    benchmark_of,
    classes_of,
    place_of,
    stream_name,
    task_labels_of,
    whole_experience,
)
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Experience


@dataclass(frozen=True)
class Task:
    """Describes the task that is being trained. A method finds it in ``self.task``.

    Avalanche's unit of training is the experience. That may be a whole task, one of its online
    pieces, or a task that is trained again.

    :ivar number: The task's number in order of arrival, from 0.
    :ivar classes: The classes of the whole task.
    :ivar old_classes: The classes of all earlier tasks. Some may be among ``classes`` too.
    :ivar earlier: The classes of each earlier task.
    :ivar label: Avalanche's task label.
    :ivar begins: Whether this is the task's first experience.
    :ivar ends: Whether this is the task's last experience, as far as is known.
    :ivar repeated: Whether this experience has been trained before.
    :ivar piece: Which of the task's ``pieces`` this is, from 0.
    :ivar has_boundaries: Whether a method may know where tasks begin and end.
    :ivar is_piece: Whether the experience was cut from an online stream.
    """

    storage_kinds = dict.fromkeys(("classes", "old_classes", "earlier"), "bookkeeping")

    number: int
    classes: list[int]
    old_classes: list[int]
    earlier: list[list[int]]
    label: int = 0
    begins: bool = True
    ends: bool = True
    repeated: bool = False
    piece: int = 0
    pieces: int = 1
    has_boundaries: bool = True
    is_piece: bool = False

    @property
    def new_classes(self) -> list[int]:
        """The task's classes that no earlier task had."""
        return sorted(set(self.classes) - set(self.old_classes))

    @property
    def returning_classes(self) -> list[int]:
        """The task's classes that an earlier task had too."""
        return sorted(set(self.classes) & set(self.old_classes))

    @property
    def absent_classes(self) -> list[int]:
        """The old classes of which this task has no image."""
        present = set(self.classes)
        return [label for label in self.old_classes if label not in present]


class Record(TypedDict):
    """A task that has begun, in values that JSON can hold."""

    position: int
    count: int | None
    column: int  # in the accuracy matrix
    digest: str  # of its labels
    classes: list[int]
    label: int
    piece: int  # the latest that was trained
    rounds: int  # how often it was trained to its end


class Tested(NamedTuple):
    """What a test experience is a test of.

    :ivar number: The task that it belongs to, or ``None`` if that has not been trained.
    :ivar column: Its column of the accuracy matrix, or ``None`` if it has none.
    :ivar is_shared: Whether it is the one test set of a stream of several tasks.
    """

    number: int | None
    column: int | None
    is_shared: bool = False


def known_task(position: int, classes: list[int]) -> Record:
    """Return the record of a finished task, of which only the position in its stream is sure."""
    return Record(
        position=position,
        count=None,
        column=position,
        digest="",
        classes=classes,
        label=0,
        piece=0,
        rounds=1,
    )


class _Objects:
    """The objects behind the records. They are held weakly, and neither copied nor saved."""

    storage_kinds = {"_held": "bookkeeping"}

    def __init__(self) -> None:
        self._held: dict[object, Callable[[], object]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Objects, ()

    def hold(self, key: object, value: object) -> None:
        if value is not None:
            self._held[key] = weakref.ref(value)

    def knows(self, key: object) -> bool:
        return key in self._held

    def get(self, key: object) -> object:
        return self._held[key]() if key in self._held else None


class TaskTracker(Stateful):
    """Follows the experiences that are trained, and tells which task each belongs to.

    :ivar records: The tasks so far, in order of arrival.
    """

    records: list[Record]

    def __init__(self) -> None:
        super().__init__()
        self.declare("bookkeeping", records=[])
        self._objects = _Objects()

    def _load_from_state_dict(self, *arguments: object) -> None:
        self._objects = _Objects()
        super()._load_from_state_dict(*arguments)  # type: ignore[arg-type]

    def _is_latest(self, whole: Experience) -> bool:
        """Whether the whole experience is that of the latest task."""
        key = len(self.records) - 1, "train"
        if not self.records or self._objects.get(key) is whole.dataset:
            return bool(self.records)
        latest, place = self.records[-1], place_of(whole)
        if place != (latest["position"], latest["count"]) or _digest(whole) != latest["digest"]:
            return False
        # Separate benchmarks may have equal labels. Only after loading can they not be told apart.
        return place.count != 1 or not self._objects.knows(key)

    def task_of(self, experience: Experience) -> Task:
        """Return the task of the experience that is about to be trained. This changes nothing."""
        whole, logged = whole_experience(experience), experience.logging()
        is_piece = isinstance(experience, OnlineCLExperience)
        drifts = is_piece and whole is experience  # its pieces were cut from no single task
        continues = bool(self.records) if drifts else self._is_latest(whole)
        earlier = [record["classes"] for record in self.records[: len(self.records) - continues]]
        task = Task(
            number=len(earlier),
            classes=classes_of(whole),
            old_classes=sorted({label for classes in earlier for label in classes}),
            earlier=earlier,
            label=task_labels_of(experience)[0],
            begins=not continues,
            repeated=continues and self.records[-1]["rounds"] > 0,
        )
        if not is_piece:
            return task
        again = continues and self._objects.get("piece") is experience.dataset
        starts = logged.is_first_subexp or not continues
        piece = 0 if starts else self.records[-1]["piece"] + (not again)
        pieces = max(logged.sub_stream_length or 0, piece + 1)
        # Avalanche does not mark a last piece that happens to be full.
        ends = not drifts and (logged.is_last_subexp or piece + 1 == logged.sub_stream_length)
        return replace(
            task,
            ends=ends,
            repeated=task.repeated or again,
            piece=piece,
            pieces=pieces,
            is_piece=True,
            has_boundaries=logged.access_task_boundaries and not drifts,
        )

    def start(self, experience: Experience, task: Task | None = None) -> Task:
        """Record that the experience is being trained, and return its :meth:`task_of`."""
        task, whole = task or self.task_of(experience), whole_experience(experience)
        if task.begins:
            self.records.append(self._record(whole, task))
        self.records[-1]["piece"] = task.piece
        self.records[-1]["classes"] = sorted({*self.records[-1]["classes"], *task.classes})
        self._objects.hold((task.number, "train"), whole.dataset)
        self._objects.hold((task.number, "benchmark"), benchmark_of(whole))
        self._objects.hold("piece", experience.dataset)
        return task

    def end(self, task: Task) -> None:
        """Record that the experience has been trained."""
        self.records[-1]["rounds"] += task.ends

    def _record(self, whole: Experience, task: Task) -> Record:
        place, digest = place_of(whole), _digest(whole)
        taken = {record["column"] for record in self.records}
        column = max(taken) + 1 if place.position in taken else place.position
        for number, old in enumerate(self.records):  # a stream may come back to an experience
            alike = (old["position"], old["count"], old["digest"]) == (*place, digest)
            if alike and (
                place.count != 1 or self._objects.get((number, "train")) is whole.dataset
            ):
                column = old["column"]
        return Record(
            position=place.position,
            count=place.count,
            column=column,
            digest=digest,
            classes=task.classes,
            label=task.label,
            piece=0,
            rounds=0,
        )

    def tested(self, experience: Experience) -> Tested:
        """Tell which task an evaluated experience belongs to."""
        whole = whole_experience(experience)
        place, benchmark, classes = place_of(whole), benchmark_of(whole), set(classes_of(whole))
        name, lengths = stream_name(whole), {record["count"] for record in self.records}
        if place.count == 1 and name != "train" and self.records and 1 not in lengths:
            trained = {label for record in self.records for label in record["classes"]}
            if lengths != {None} or len(self.records) > 1 or classes >= trained:
                return Tested(None, 0, is_shared=True)

        def fits(record: Record) -> bool:
            same_stream = record["count"] in (None, place.count) or place.count is None
            overlaps = not (classes and record["classes"]) or classes & set(record["classes"])
            return same_stream and bool(overlaps)

        numbers = [
            number
            for number, record in enumerate(self.records)
            if record["position"] == place.position and fits(record)
        ]
        if place.count == 1:
            numbers = self._of_benchmark(numbers, benchmark, name, whole.dataset)
        if not numbers and place.count not in lengths and None not in lengths:
            equal = [
                n for n, record in enumerate(self.records) if set(record["classes"]) == classes
            ]
            numbers = equal if len(equal) == 1 else []
        if numbers:
            return Tested(numbers[-1], self.records[numbers[-1]]["column"])
        is_free = all(record["column"] != place.position for record in self.records)
        return Tested(None, place.position if is_free else None)

    def _of_benchmark(
        self, numbers: list[int], benchmark: object, name: str, dataset: object
    ) -> list[int]:
        """Of tasks that came as separate benchmarks, the one that a test set belongs to."""
        objects = self._objects
        for part, value in (("benchmark", benchmark), (name, dataset)):
            if own := [n for n in numbers if value is not None and objects.get((n, part)) is value]:
                return own
        # Otherwise, test sets are taken to come in the order of their tasks.
        free = [n for n in numbers if objects.get((n, name)) is None]
        if len(numbers) == 1 and len(self.records) == 1:  # one benchmark, perhaps built anew
            return numbers
        for number in free[:1]:
            objects.hold((number, name), dataset)
        return free[:1]


def _digest(experience: Experience) -> str:
    targets = experience.dataset.targets
    return xxh3_64_hexdigest(repr([int(label) for label in targets]).encode())
