import shutil
import struct
import unicodedata
from zlib import compress, crc32

import numpy as np
import pytest
import torch
from helpers import coloured, save_npz
from PIL import Image

from avalanche_realistic.benchmarks import load_source, make_benchmark, read_images

RED = (200, 30, 30)


def folder(root, classes=("cat", "dog")):
    for split in ("train", "test"):
        for name in classes:
            (root / split / name).mkdir(parents=True)
            Image.new("RGB", (12, 12), RED).save(root / split / name / "z.png")
    return root


def first_image(root):
    return (
        make_benchmark(root, n_experiences=1, class_order="natural").train_stream[0].dataset[0][0]
    )


def palette():
    return Image.new("RGB", (12, 12), RED).quantize(4)


@pytest.mark.parametrize(
    ("file", "image", "colour"),
    [
        ("a.PNG", Image.new("L", (12, 12), 90), (90, 90, 90)),
        ("a.png", Image.new("1", (12, 12), 1), (255, 255, 255)),
        ("a.png", Image.new("I;16", (12, 12), 90 * 257), (90, 90, 90)),
        ("a.png", Image.new("RGBA", (12, 12), (*RED, 255)), RED),
        ("a.png", Image.new("RGBA", (12, 12), (*RED, 0)), (255, 255, 255)),
        ("a.png", Image.new("LA", (12, 12), (90, 255)), (90, 90, 90)),
        ("a.gif", palette(), RED),
        ("a.JPEG", Image.new("RGB", (30, 17), RED).convert("CMYK"), RED),
        ("a.webp", Image.new("RGB", (9, 40), RED), RED),
        ("a.tiff", Image.new("RGB", (12, 12), RED), RED),
        ("aà é.bmp", Image.new("RGB", (12, 12), RED), RED),
    ],
)
def test_every_kind_of_image_loads_with_its_colour(tmp_path, file, image, colour):
    image.save(folder(tmp_path / "d") / "train" / "cat" / file)
    loaded = first_image(tmp_path / "d")
    assert loaded.dtype == torch.float32 and loaded.shape[0] == 3
    assert (loaded.mean((1, 2)) * 255).tolist() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("file", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_exif_rotation_is_applied(tmp_path, file):
    pixels = np.zeros((8, 16, 3), np.uint8)
    pixels[:, :8] = 255  # the left half, which orientation 6 turns to the top
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(folder(tmp_path / "d") / "train" / "cat" / file, exif=exif)
    files = load_source(tmp_path / "d").train.images
    assert files.shape(0) == files.read(0).shape == (16, 8, 3)
    assert files.read(0)[:6].min() > 200 and files.read(0)[10:].max() < 50


def test_litter_is_ignored_and_accents_match_across_systems(tmp_path):
    root = folder(tmp_path / "d", ["éclair", "sea_lion", "n01443537"])
    (root / "test" / "éclair").rename(root / "test" / unicodedata.normalize("NFD", "éclair"))
    for place in (root, root / "train", root / "train" / "éclair"):
        for name in (".DS_Store", "._z.png", "Thumbs.db", "notes.txt"):
            (place / name).write_bytes(b"\0junk")
    (root / "train" / "__MACOSX").mkdir()
    source = load_source(root)
    assert source.class_names == ["goldfish", "sea lion", "éclair"]
    assert (len(source.train), len(source.test)) == (3, 3)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 20, 900])
def test_a_broken_image_is_named_before_training(tmp_path, suffix, kept):
    path = folder(tmp_path / "d") / "test" / "dog" / f"bad.{suffix}"
    Image.fromarray(coloured(1, size=64)[0][0]).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"bad.{suffix}"):
        make_benchmark(tmp_path / "d")


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_class_missing_from_a_split_is_named(tmp_path, split):
    shutil.rmtree(folder(tmp_path / "d") / split / "dog")
    with pytest.raises(ValueError, match=f"{split} split.*'dog'"):
        load_source(tmp_path / "d")


def test_an_image_outside_the_class_folders_is_not_dropped_silently(tmp_path):
    Image.new("RGB", (4, 4)).save(folder(tmp_path / "d") / "train" / "loose.png")
    with pytest.raises(ValueError, match="loose.png"):
        load_source(tmp_path / "d")


@pytest.mark.parametrize(
    "change",
    [
        lambda a: {"y_train": a["y_train"][:, None].astype(np.uint8)},
        lambda a: {"y_train": a["y_train"].astype(float)},
        lambda a: {"x_train": a["x_train"].transpose(0, 3, 1, 2)},
        lambda a: {"class_names": a["class_names"].astype("S")},
    ],
)
def test_npz_files_as_people_save_them_give_the_same_benchmark(tmp_path, change):
    clean = save_npz(tmp_path / "clean.npz")
    other = save_npz(tmp_path / "other.npz", **change(np.load(clean)))
    assert make_benchmark(other).digest() == make_benchmark(clean).digest()


def test_npz_labels_without_names_may_be_any_numbers(tmp_path):
    labels = {"y_train": coloured(11)[1] * 10 + 1, "y_test": coloured(4)[1] * 10 + 1}
    source = load_source(save_npz(tmp_path / "a.npz", class_names=None, **labels))
    assert source.class_names[:2] == ["1", "11"]
    assert source.train.labels.tolist() == coloured(11)[1].tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_test": None}, "lacks the arrays.*x_test"),
        ({"x_train": coloured(11)[0] / 255}, "uint8"),
        ({"x_train": coloured(11)[0].reshape(88, -1)}, "N x height x width"),
        ({"y_train": np.arange(5)}, "one label for each image"),
        ({"y_train": coloured(11)[1] + 1}, "label 8"),
        ({"y_test": coloured(4)[1].clip(1)}, "no image of the class 'red'"),
        ({"class_names": np.array([print] * 8, dtype=object)}, "never unpickled"),
    ],
)
def test_a_bad_npz_gets_its_cause_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_source(save_npz(tmp_path / "a.npz", **changes))


def test_a_cut_npz_is_named(tmp_path):
    path = save_npz(tmp_path / "a.npz")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="a.npz"):
        load_source(path)


def test_digits_keeps_every_image():
    source = load_source("digits")
    assert (len(source.train), len(source.test)) == (1442, 355)
    assert source.train.images.pixels.max() == 255


def test_unknown_sources_suggest_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'cifar100'"):
        load_source("cifar1000")
    with pytest.raises(FileNotFoundError, match="gone.npz"):
        load_source("gone.npz")


@pytest.mark.parametrize("peak", [255, 1023, 4095, 16383, 70000, -5])
def test_a_deep_image_that_would_load_dark_or_clipped_is_named(tmp_path, peak):
    pixels = np.full((12, 12), peak, np.uint16 if 0 < peak < 2**16 else np.int32)
    Image.fromarray(pixels).save(folder(tmp_path / "d") / "train" / "cat" / "deep.tiff")
    with pytest.raises(ValueError, match=f"deep.tiff.*{peak}"):
        make_benchmark(tmp_path / "d")


@pytest.mark.parametrize("value", [200, 4095, 200 * 257])
def test_sixteen_bit_colour_is_not_black_either(tmp_path, value):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", compress(struct.pack(">B3H", 0, *[value] * 3))) + chunk(b"IEND", b"")
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    if value > 2**14:
        assert (read_images([path]) * 255).flatten().tolist() == [200] * 3
    else:
        with pytest.raises(ValueError, match="a.png.*16-bit"):
            read_images([path])


@pytest.mark.parametrize("pattern", ["{}", "class_{}", "{}_x"])
def test_numbered_folders_take_names_in_numeric_order(tmp_path, pattern):
    for split in ("train", "test"):
        for number in range(12):
            (place := tmp_path / "d" / split / pattern.format(number)).mkdir(parents=True)
            Image.new("L", (4, 4), number).save(place / "a.png")
    names = [f"name {number}" for number in range(12)]
    benchmark = make_benchmark(tmp_path / "d", class_names=names, n_experiences=1)
    for x, y, _ in benchmark.train_stream[0].dataset:
        assert benchmark.class_names[y] == f"name {round(float(x.max()) * 255)}"


def test_wordnet_ids_get_names_that_do_not_mislead(tmp_path):
    wnids = ["n02012849", "n02231487", "n02892201", "n03126707", "n03854065", "n04399382"]
    assert load_source(folder(tmp_path / "d", wnids)).class_names == [
        *("crane bird", "stick insect", "brass memorial plaque"),
        *("construction crane", "pipe organ", "teddy bear"),
    ]
