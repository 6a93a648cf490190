"""Each named source, from a loopback server that holds small files in the real formats."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import scipy.io
from PIL import Image
from torchvision import datasets

from avalanche_realistic.benchmarks import FiveDatasets, catalog, load_source, make_benchmark


def md5(data):
    return hashlib.md5(data).hexdigest()


def tar(files, mode="w:gz"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def picture(shade, mode="RGB", kind="JPEG", side=28):
    stream = io.BytesIO()
    Image.new("L", (side, side), shade).convert(mode).save(stream, kind)
    return stream.getvalue()


def shades(count, *shape):
    """Image i has the class i % 10, and every pixel at 20 times that."""
    labels = (np.arange(count) % 10).astype(np.uint8)
    return np.broadcast_to(labels.reshape(-1, *[1] * len(shape)) * 20, (count, *shape)), labels


class Mirror:
    def __init__(self, url, files, patch):
        self.url, self.files, self.patch = url, files, patch

    def add(self, name, data):
        self.files[f"/{name}"] = data
        return f"{self.url}/{name}"

    def archive(self, name, file, data):
        entry = replace(catalog.ARCHIVES[name], url=self.add(file, data), md5=md5(data))
        self.patch.setitem(catalog.ARCHIVES, name, entry)

    def cifar(self, kind, label_key):
        def batch(count):
            pixels, labels = shades(count, 3072)
            return pickle.dumps({"data": pixels.copy(), label_key: labels.tolist()})

        files = {"a": batch(20), "b": batch(10)}
        files["meta"] = pickle.dumps({"names": [f"thing_{i}" for i in range(10)]})
        data = tar({f"{kind.base_folder}/{name}": content for name, content in files.items()})
        values = {
            "url": self.add(kind.filename, data),
            "tgz_md5": md5(data),
            "train_list": [["a", md5(files["a"])]],
            "test_list": [["b", md5(files["b"])]],
            "meta": {"filename": "meta", "key": "names", "md5": md5(files["meta"])},
        }
        for name, value in values.items():
            self.patch.setattr(kind, name, value)

    def idx(self, kind):
        resources = []
        for prefix, count in (("train", 20), ("t10k", 10)):
            for part, array in zip(
                ("images-idx3", "labels-idx1"), shades(count, 28, 28), strict=True
            ):
                header = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
                name, data = f"{prefix}-{part}-ubyte.gz", gzip.compress(header + array.tobytes())
                self.add(f"{kind.__name__}/{name}", data)
                resources.append((name, md5(data)))
        self.patch.setattr(kind, "mirrors", [f"{self.url}/{kind.__name__}/"])
        self.patch.setattr(kind, "resources", resources)

    def svhn(self):
        splits = {}
        for split, count in (("train", 20), ("test", 10)):
            (pixels, labels), stream = shades(count, 32, 32, 3), io.BytesIO()
            ten_for_zero = np.where(labels == 0, 10, labels)[:, None]
            scipy.io.savemat(stream, {"X": pixels.transpose(1, 2, 3, 0), "y": ten_for_zero})
            name, data = f"{split}_32x32.mat", stream.getvalue()
            splits[split] = [self.add(name, data), name, md5(data)]
        self.patch.setattr(datasets.SVHN, "split_list", splits)

    def notmnist(self, broken=2):
        files = {
            f"notMNIST_small/{letter}/{i}.png": picture(20 * label, "L", "PNG")
            for label, letter in enumerate("ABCDEFGHIJ")
            for i in range(10)
        }
        files |= {f"notMNIST_small/A/empty{i}.png": b"" for i in range(broken)}
        self.archive("notmnist", "notmnist.tar.gz", tar(files))

    def imagenets(self):
        wnids = ("n01443537", "n01484850")
        files = {
            f"imagenet-r/{w}/{i}.jpg": picture(20 * c)
            for c, w in enumerate(wnids)
            for i in range(10)
        }
        self.archive("imagenet_r", "r.tar", tar({**files, "imagenet-r/README.txt": b"-"}, "w"))
        for split, numbers in (("train", (9, *range(7))), ("test", (7, 8))):
            rows = "".join(f"- data/imagenet-r/{w}/{i}.jpg\n" for i in numbers for w in wnids[::-1])
            data = f"data:\n{rows}targets:\n- 1\n".encode()
            self.add(f"imagenet-r_{split}.yaml", data)
            self.patch.setitem(catalog.IMAGENET_R_LISTS, split, hashlib.sha256(data).hexdigest())
        self.patch.setattr(catalog, "IMAGENET_R_URL", self.url)
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for label, wnid in enumerate(wnids):
                archive.writestr(f"tiny-imagenet-200/train/{wnid}/{wnid}_boxes.txt", "-")
                archive.writestr(
                    f"tiny-imagenet-200/train/{wnid}/images/0.JPEG", picture(20 * label)
                )
                archive.writestr(
                    f"tiny-imagenet-200/val/images/{1 - label}.JPEG", picture(20 * label)
                )
            notes = f"0.JPEG\t{wnids[1]}\t0\t0\t9\t9\n1.JPEG\t{wnids[0]}\t0\t0\t9\t9\n"
            archive.writestr("tiny-imagenet-200/val/val_annotations.txt", notes)
        self.archive("tiny_imagenet", "tiny.zip", stream.getvalue())

    def cub(self):
        names = [f"{kind}/{i}.jpg" for kind in ("001.Sooty_Albatross", "002.Auk") for i in range(3)]
        files = {f"images/{name}": picture(20 * (i // 3)) for i, name in enumerate(names)}
        files["images.txt"] = "".join(f"{i + 1} {n}\n" for i, n in enumerate(names)).encode()
        files["train_test_split.txt"] = b"1 0\n2 1\n3 1\n4 1\n5 0\n6 1\n"
        self.archive("cub200", "cub.tgz", tar({f"CUB_200_2011/{n}": d for n, d in files.items()}))

    def core50(self):
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for session in range(1, 12):
                for label, thing in enumerate((1, 6, 12)):
                    name = f"core50_128x128/s{session}/o{thing}/C_{session:02}_{thing:02}_000.png"
                    archive.writestr(name, picture(20 * label, kind="PNG"))
        self.archive("core50", "core50.zip", stream.getvalue())


@pytest.fixture
def mirror(monkeypatch):
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in files else 404)
            self.send_header("Content-Length", len(files.get(self.path, b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        mirror = Mirror(f"http://127.0.0.1:{server.server_port}", files, monkeypatch)
        mirror.cifar(datasets.CIFAR10, "labels")
        mirror.cifar(datasets.CIFAR100, "fine_labels")
        mirror.idx(datasets.MNIST)
        mirror.idx(datasets.FashionMNIST)
        for add in (mirror.svhn, mirror.notmnist, mirror.imagenets, mirror.cub, mirror.core50):
            add()
        yield mirror
        server.shutdown()


SOURCES = {
    "CIFAR-10": (20, 10, "thing 1"),
    "cifar100": (20, 10, "thing 1"),
    "MNIST": (20, 10, "handwritten digit 1"),
    "Fashion-MNIST": (20, 10, "Trouser"),
    "svhn": (20, 10, "street house number 1"),
    "notMNIST": (90, 10, "letter B"),
    "TinyImageNet": (2, 2, "great white shark"),
    "ImageNet-R": (16, 4, "great white shark"),
    "CUB-200": (4, 2, "Auk"),
    "CORe50": (24, 9, "mobile phone 1"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_downloads_only_when_asked_and_only_once(mirror, tmp_path, name):
    with pytest.raises(FileNotFoundError, match="download=True"):
        load_source(name, tmp_path / "data")
    load_source(name, tmp_path / "data", download=True)
    mirror.files.clear()
    source = load_source(name, tmp_path / "data", download=True)
    assert (len(source.train), len(source.test), source.class_names[1]) == SOURCES[name]
    for split in (source.train, source.test):
        shade = [split.images.read(i).mean() for i in range(len(split))]
        assert shade == pytest.approx((20 * split.labels).tolist(), abs=1)


@pytest.mark.parametrize("name", SOURCES)
def test_a_damaged_download_leaves_nothing(mirror, tmp_path, name):
    for path, data in mirror.files.items():
        if "train" not in path:  # sources of several files fail midway
            mirror.files[path] = data[:-9]
    with pytest.raises(OSError, match=f"(?i)download.*{name[:3]}"):
        load_source(name, tmp_path / "data", download=True)
    assert list((tmp_path / "data").iterdir()) == []


def test_notmnist_counts_a_few_broken_files_and_refuses_many(mirror, tmp_path):
    assert load_source("notmnist", tmp_path / "a", download=True).skipped == 2
    mirror.notmnist(broken=6)
    with pytest.raises(ValueError, match="6 broken files"):
        load_source("notmnist", tmp_path / "b", download=True)


def test_imagenet_r_follows_the_public_lists_and_checks_them(mirror, tmp_path):
    source = load_source("imagenet_r", tmp_path, download=True)
    assert [path.name for path in source.test.images.paths] == ["7.jpg", "7.jpg", "8.jpg", "8.jpg"]
    (tmp_path / "imagenet-r_test.yaml").write_text("data: []")
    with pytest.raises(OSError, match="imagenet-r_test.yaml has the SHA256"):
        load_source("imagenet_r", tmp_path)
    (tmp_path / "imagenet-r_test.yaml").unlink()
    mirror.add("imagenet-r_test.yaml", b"data: []")
    with pytest.raises(OSError, match="nothing was kept"):
        load_source("imagenet_r", tmp_path, download=True)
    with pytest.raises(FileNotFoundError, match="download=True.*imagenet-r_test.yaml"):
        load_source("imagenet_r", tmp_path)


def test_notmnist_holds_out_other_fonts_for_each_letter(mirror, tmp_path):
    source = load_source("notmnist", tmp_path, download=True)
    assert len({path.name for path in source.test.images.paths}) > 3


def test_core50_has_eight_sessions_and_one_test_set(mirror, tmp_path):
    benchmark = make_benchmark("core50", "domain_incremental", root=tmp_path, download=True)
    assert benchmark.task_domains == ["s11", "s4", "s2", "s9", "s1", "s6", "s5", "s8"]
    assert [len(task.dataset) for task in benchmark.train_stream] == [3] * 8
    assert [len(task.dataset) for task in benchmark.test_stream] == [9]


def test_five_datasets_has_fifty_distinct_classes_of_one_size(mirror, tmp_path):
    benchmark = FiveDatasets(setting="category_randomized", root=tmp_path, download=True)
    assert benchmark.n_classes_per_exp == [10] * 5
    assert len(set(benchmark.class_names)) == 50
    assert (benchmark.class_sources[13], benchmark.class_sources[33]) == ("mnist", "svhn")
    shapes = {sample[0].shape for task in benchmark.train_stream for sample in task.dataset}
    assert shapes == {(3, 32, 32)}
