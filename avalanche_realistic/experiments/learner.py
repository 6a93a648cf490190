"""A trained model that classifies photos, learns more, and can be saved and exported."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Self

import torch
from rich.console import Console
from torch import Tensor

from avalanche_realistic.benchmarks.build import SourceLike
from avalanche_realistic.experiments import exporting, learning, loading
from avalanche_realistic.experiments.learning import Lesson
from avalanche_realistic.experiments.predicting import Photo, Predictor, listed
from avalanche_realistic.experiments.randomness import own_random_numbers
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.plugins.core.method import method_of
from avalanche_realistic.strategy import Strategy


class Learner:
    """A trained model that classifies photos, learns more classes, and can be saved or exported.

    You get one from :func:`load_run`. ``docs/trained-models.md`` is its guide.

    Wherever it takes ``photos``, those are files, folders or PIL images, alone or in a list. A
    folder stands for all images in and below it. A ``task`` is the number of the photos' task in a
    task-aware run, counted from 0. Without it, all learned classes compete.
    """

    def __init__(self, description: loading.Description, strategy: Strategy) -> None:
        self._description, self._strategy = description, strategy
        self._method = method_of(strategy)

    @property
    def model(self) -> Classifier:
        """The module that maps images in [0, 1] to logits by class id. Learning replaces it."""
        return self._method.model

    @property
    def class_names(self) -> list[str]:
        """The name of each class id, which is each column of the logits and probabilities."""
        return list(self._description.class_names)

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The height and width that photos are brought to, if the run has recorded them."""
        return self._description.image_size

    @property
    def lessons(self) -> list[Lesson]:
        """What each call of :meth:`learn` has added since the run."""
        return [Lesson(**values) for values in self._description.lessons]

    def _require_plain_images(self) -> None:
        if self._description.settings.benchmark.get("permuted"):
            raise ValueError(
                "This run has learned images with shuffled pixels, so it cannot take photos. Give "
                "its `model` images from the same benchmark."
            )

    def stream(
        self,
        photos: Photo | Iterable[Photo],
        task: int | None = None,
        on_unreadable: Callable[[ValueError], object] | None = None,
    ) -> Iterator[tuple[Photo, Tensor]]:
        """Give each photo with its probabilities, in order, holding only two batches at a time.

        :param on_unreadable: Is given the error of each photo that cannot be read, which is then
            left out. By default that error is raised.
        """
        self._require_plain_images()
        batches = Predictor(self._method, self._description, task).batches
        return (
            pair
            for own, logits in batches(listed(photos), on_unreadable)
            for pair in zip(own, logits.softmax(1), strict=True)
        )

    def probabilities(self, photos: Photo | Iterable[Photo], task: int | None = None) -> Tensor:
        """Return the softmax of the logits: a row for each photo and a column for each class."""
        rows = [row for _, row in self.stream(photos, task)]
        return torch.stack(rows) if rows else torch.zeros(0, len(self.class_names))

    def predict(self, photos: Photo | Iterable[Photo], task: int | None = None) -> list[str]:
        """Return the name of each photo's most probable class."""
        names = self.class_names
        return [names[int(row.argmax())] for _, row in self.stream(photos, task)]

    def learn(
        self,
        source: SourceLike,
        *,
        memory_budget: float | None = None,
        console: Console | None = None,
        **options: object,
    ) -> Self:
        """Learn a source as one more task, with the run's settings, and return this learner.

        New names become new classes, and known names merge with their classes. After an error
        or an interruption, the learner is as it was before.

        :param source: Anything that ``load_source`` takes or returns. If it has no test images, as
            many are held out as the run would have. ``test_share=0`` learns all of them.
        :param memory_budget: A budget in MB, in place of the run's.
        :param console: Where to show a progress bar.
        :param options: More arguments of ``load_source``.
        """
        self._require_plain_images()
        require_at_least(0, memory_budget=memory_budget)
        before, settings = self._description, self._description.settings
        if memory_budget is not None:
            before = replace(before, settings=replace(settings, memory_budget=memory_budget))
        loaded = learning.read_source(source, settings, options)
        with own_random_numbers():
            self._description, self._strategy = learning.learn(
                before, self._strategy, loaded, console or Console(quiet=True)
            )
        self._method = method_of(self._strategy)
        return self

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a folder that :func:`load_run` opens. One that holds a model is refused."""
        loading.write_folder(folder, self._description, self._strategy)

    def export(self, path: str | PathLike[str], task: int | None = None) -> None:
        """Write a ``.pt2`` program of ``torch.export``, or an ``.onnx`` model, by the suffix.

        It maps a batch of any size, of images in [0, 1], to logits, and runs without this package.
        The class names are in the file, as JSON.
        """
        exporting.export(self._method, self._description, Path(path).expanduser(), task)


def load_run(
    folder: str | PathLike[str],
    device: str | None = "cpu",
    *,
    trust_code: bool = False,
    weights: str | PathLike[str] | None = None,
    image_size: int | None = None,
) -> Learner:
    """Open a finished run, or a saved learner. Neither the data nor a GPU is needed.

    :param device: Where the model predicts and learns. ``None`` is the fastest that there is.
    :param trust_code: Import the method, add-ons or backbone that the folder names as
        ``module:name``. That runs their code, so by default such a folder is refused.
    :param weights: Where the file of the run's ``--weights`` is now, if it has moved.
    :param image_size: The side of the run's training images, which version 0.2.0 did not record.
    """
    moved = None if weights is None else str(Path(weights).expanduser().resolve())
    require_at_least(1, image_size=image_size)
    description, strategy = loading.open_folder(folder, device, trust_code, moved)
    if image_size is not None:
        if description.image_size not in (None, (image_size, image_size)):
            raise ValueError(f"This run's images have the size {description.image_size}.")
        description = replace(description, image_size=(image_size, image_size))
    return Learner(description, strategy)
