"""The cost of `predict` beside a bare backbone pass, and its memory on ten times as many photos.

    python benchmarks/predict.py time RUN FOLDER
    python benchmarks/predict.py memory RUN FOLDER

RUN is a finished run, and FOLDER holds at least --photos photos, in or below it.
"""

import argparse
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command line does, for both sides

import torch

from avalanche_realistic import load_run
from avalanche_realistic.benchmarks import read_images
from avalanche_realistic.benchmarks.folders import image_files
from avalanche_realistic.cli import main

BATCH_SIZE = 32


def predict(run, files, scratch, device):
    """The whole command, opening of the run included, on a folder of links to the files."""
    with TemporaryDirectory(dir=scratch) as folder:
        for number, file in enumerate(files):
            Path(folder, f"{number}{file.suffix}").symlink_to(file.resolve())
        out = str(Path(scratch, "predictions.csv"))
        if main(["predict", run, folder, "--out", out, "--device", device]):
            raise SystemExit("predict failed.")


@torch.no_grad()
def bare(backbone, batch, count):
    """The library's own forward pass, on a batch that is decoded, resized and normalised."""
    forward = getattr(backbone, "encode_image", backbone)
    for start in range(0, count, BATCH_SIZE):
        forward(batch[: count - start]).cpu()


def timed(work):
    start = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - start[0], time.process_time() - start[1]


def compare_time(run, files, scratch, device):
    learner = load_run(run, device)
    backbone = learner.model.backbone
    batch = learner.model.prepare(read_images(files[:BATCH_SIZE], learner.image_size).to(device))
    bare(backbone, batch, BATCH_SIZE)
    theirs = timed(lambda: bare(backbone, batch, len(files)))
    ours = timed(lambda: predict(run, files, scratch, device))
    for clock, mine, other in zip(("wall", "CPU"), ours, theirs, strict=True):
        print(f"{clock} time: predict {mine:.1f} s, bare {other:.1f} s, ratio {mine / other:.2f}")


def peak(*arguments):
    predict(*arguments)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def compare_memory(run, files, scratch, device):
    peaks = []
    for times in (1, 10):
        with ProcessPoolExecutor(1) as process:  # a new one, which holds nothing of the last
            peaks.append(process.submit(peak, run, files * times, scratch, device).result())
    few, many = peaks
    print(f"ru_maxrss: {few:,}, then {many:,} on ten times as many; ratio {many / few:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "memory"))
    parser.add_argument("run")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    found = image_files(options.folder)
    if len(found) < options.photos:
        parser.error(f"{options.folder} holds only {len(found)} photos.")
    chosen = found[:: len(found) // options.photos][: options.photos]
    with TemporaryDirectory() as scratch:
        compare = compare_time if options.what == "time" else compare_memory
        compare(options.run, chosen, scratch, options.device)
