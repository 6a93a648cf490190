"""Train Strata on one folder, add the classes of a second, and classify new images.

The images are scikit-learn's handwritten digits, written out as class folders. The backbone is a
pretrained ViT-Tiny, which is downloaded once (23 MB). Everything is written below --out.
"""

import argparse
import csv
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from avalanche_realistic.cli import main as avalanche_realistic

NAMES = "zero one two three four five six seven eight nine".split()
BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
COMMANDS = [
    f"run --method strata --backbone {BACKBONE} --data first --experiences 1 --out model",
    "learn model second --out larger_model",
    "predict larger_model new --out predictions.csv",
]


def write_folders(per_class):
    """Put the digits 0 to 4 into first/, 5 to 9 into second/, and other images of all in new/."""
    digits = load_digits()
    for label, name in enumerate(NAMES):
        images = (digits.images[digits.target == label] * 255 / 16).astype(np.uint8)
        folder = Path("first" if label < 5 else "second", name)
        files = [folder / f"{number}.png" for number in range(per_class)]
        files += [Path("new", f"{name}_{number}.png") for number in range(5)]
        for file, image in zip(files, images, strict=False):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(file)


def main(arguments=None):
    """Run the three commands, and return the share of the new images that are named rightly."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/add_classes"))
    parser.add_argument("--per-class", type=int, default=30)
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    with chdir(options.out):
        write_folders(options.per_class)
        for command in COMMANDS:
            print(f"$ avalanche-realistic {command}", flush=True)
            if status := avalanche_realistic(command.split()):
                raise SystemExit(status)
        rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    right = sum(Path(row["file"]).name.startswith(row["class"]) for row in rows)
    print(f"{right} of {len(rows)} new images are right. See {options.out / 'predictions.csv'}.")
    return right / len(rows)


if __name__ == "__main__":
    main()
