"""From any number of photos to logits, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from os import PathLike
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from avalanche_realistic.benchmarks import read_images
from avalanche_realistic.benchmarks.folders import image_files
from avalanche_realistic.experiments.loading import Description
from avalanche_realistic.models.heads import only_classes, widened
from avalanche_realistic.models.passes import PassContext
from avalanche_realistic.plugins.core.method import MethodPlugin

Photo = str | PathLike[str] | Image.Image
_BATCH_SIZE = 32


def listed(photos: Photo | Iterable[Photo]) -> Iterator[Photo]:
    """Give the photos one by one, with the images in and below a folder in that folder's place."""
    for photo in [photos] if isinstance(photos, str | PathLike | Image.Image) else photos:
        if not isinstance(photo, str | PathLike | Image.Image):
            raise ValueError(
                f"Give files, folders or PIL images, not a {type(photo).__name__}. A tensor of "
                "images in [0, 1] goes straight into the learner's `model`."
            )
        if isinstance(photo, Image.Image) or not (path := Path(photo).expanduser()).is_dir():
            yield photo
        else:
            yield from image_files(path)


class Predictor:
    """A series of predictions by one model, whose weights stay as they are meanwhile.

    :param task: In a task-aware run, the number of the images' task, counted from 0.
    """

    def __init__(
        self, method: MethodPlugin, description: Description, task: int | None = None
    ) -> None:
        tasks = description.task_classes
        is_task_aware = method.task_aware or description.settings.benchmark.get("task_aware")
        if task is not None and not is_task_aware:
            raise ValueError("This run is not task-aware, so it cannot be told a task.")
        if task is not None and not 0 <= task < len(tasks):
            raise ValueError(f"task is from 0 to {len(tasks) - 1}, not {task}.")
        self.model, self.size = method.model, description.image_size
        self.width = len(description.class_names)
        self.classes = None if task is None else tasks[task]
        self.context = PassContext(task=task)  # it keeps what passes share, such as folded weights
        self.batch_size = 1 if method.leaks else _BATCH_SIZE  # alone, an image has no batch mates
        self.device = next(self.model.parameters(), torch.empty(0)).device

    def run(self, images: Tensor) -> Tensor:
        """Return one column for each class name, given images in [0, 1] on the model's device."""
        logits = widened(self.model.run(images, self.context).logits, self.width)
        return logits if self.classes is None else only_classes(logits, self.classes)

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """Return :meth:`run` in evaluation mode, for images on the CPU and with logits there."""
        with self.model.evaluating():
            logits = self.run(images.to(self.device)).cpu()
        if logits.isnan().any():
            raise ValueError("The model gives NaN for these images, so it cannot classify them.")
        return logits

    def batches(
        self, photos: Iterable[Photo], on_unreadable: Callable[[ValueError], object] | None = None
    ) -> Iterator[tuple[list[Photo], Tensor]]:
        """Give the photos in their order, a few at a time, with their logits.

        Threads decode the next batch while the model works on this one.

        :param on_unreadable: Is given the error of each photo that cannot be read, which is then
            left out. By default that error is raised.
        """
        waiting = iter(photos)
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:

            def start(photo: Photo) -> Callable[[], Tensor]:
                if isinstance(photo, Image.Image):  # Pillow's objects are not safe in threads
                    return lambda: read_images([photo], self.size)
                return pool.submit(read_images, [photo], self.size).result

            def start_batch() -> list[tuple[Photo, Callable[[], Tensor]]]:
                return [(photo, start(photo)) for photo in islice(waiting, self.batch_size)]

            ahead = start_batch()
            while ahead:
                batch, ahead, read = ahead, start_batch(), []
                for photo, result in batch:
                    try:
                        read.append((photo, result()))
                    except ValueError as error:
                        if on_unreadable is None:
                            raise
                        on_unreadable(error)
                for _, alike in groupby(read, lambda pair: pair[1].shape):
                    own, images = zip(*alike, strict=True)
                    yield list(own), self.logits(torch.cat(images))
