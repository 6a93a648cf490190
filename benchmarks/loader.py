"""Augmented batches of photos each second, beside torchvision's ImageFolder with PIL transforms.

    python benchmarks/loader.py --photos 20000 --folder PHOTOS

The photos are the JPEG files below a folder, used again as often as needed, or else generated ones
of 500 x 375. Both sides deliver normalised random crops of 224 x 224 on the same cores. The target
is 3 times torchvision's best rate, from our second epoch on.
"""

import argparse
import os
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from avalanche_realistic.benchmarks import loader_workers, make_benchmark
from avalanche_realistic.benchmarks.batches import Batches
from avalanche_realistic.models.backbones.base import InputSpec
from avalanche_realistic.models.preprocess import Preprocessor, Transforms

MEAN, STD, SIDE, CLASSES = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224, 10


def generate(folder, count=200):
    """Save smooth images with some grain, of about the file size of ImageNet's."""
    random = np.random.RandomState(0)
    for index in range(count):
        size = (500, 375) if index % 4 else (375, 500)
        coarse = Image.fromarray(random.randint(256, size=(24, 24, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))
        grainy = (smooth + random.normal(0, 12, (*size[::-1], 1))).clip(0, 255)
        Image.fromarray(grainy.astype(np.uint8)).save(folder / f"{index}.jpg", quality=92)


def lay_out(photos, count, root):
    """Link so many photos into class folders."""
    for index, photo in zip(range(count), cycle(photos), strict=False):
        (place := root / f"class{index % CLASSES}").mkdir(parents=True, exist_ok=True)
        (place / f"{index}.jpg").symlink_to(photo.resolve())


def measure(name, batches, device):
    """Print and return the images for each second on the clock, and of CPU time."""
    clock, cpu = time.perf_counter(), sum(os.times()[:4])
    count = sum(len(batch) for batch in batches)
    if device.type == "cuda":
        torch.cuda.synchronize()
    rates = count / np.array([time.perf_counter() - clock, sum(os.times()[:4]) - cpu])
    print(f"{name:32} {rates[0]:8,.0f} images/s {rates[1]:8,.0f} images/CPU s", flush=True)
    return rates


def theirs(root, workers, batch_size, device):
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    dataset = ImageFolder(root, transforms.Compose(steps))
    options = {"num_workers": workers, "pin_memory": device.type == "cuda"}
    return (images.to(device) for images, _ in DataLoader(dataset, batch_size, True, **options))


def ours(benchmark, batch_size, device):
    augmentation = Transforms(scale=(0.08, 1.0), flip=True)
    prepare = Preprocessor(InputSpec((SIDE, SIDE), 3, MEAN, STD), augmentation, "raw").train()
    options = {"batch_size": batch_size, "num_workers": loader_workers(benchmark, device)}
    loader = Batches(benchmark.train_stream[0].dataset, device, shuffle=True, **options)
    return (prepare(images) for images, *_ in loader)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=20_000)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, cpu_count()])
    args = parser.parse_args()
    shared = args.batch_size, args.device
    with tempfile.TemporaryDirectory() as scratch:
        if not args.folder:
            generate(Path(scratch))
        root = Path(scratch, "classes")
        lay_out(sorted(Path(args.folder or scratch).rglob("*.jpg")), args.photos, root)
        peers = [
            measure(f"ImageFolder, {workers} workers", theirs(root, workers, *shared), args.device)
            for workers in args.workers
        ]
        started = time.perf_counter()
        benchmark = make_benchmark(root, n_experiences=1, test_share=0)
        print(f"checking the files took {time.perf_counter() - started:.1f} s")
        measure("ours, first epoch", ours(benchmark, *shared), args.device)
        ratios = measure("ours, second epoch", ours(benchmark, *shared), args.device)
    clock, cpu = ratios / np.max(peers, axis=0)
    print(f"ratio to the best: {clock:.2f} on the clock, {cpu:.2f} in CPU time (target 3)")


if __name__ == "__main__":
    main()
