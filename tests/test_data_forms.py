"""Folders, lists, datasets and tables: each form of one data set gives the same benchmark."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from avalanche_realistic.benchmarks import load_source, make_benchmark
from avalanche_realistic.benchmarks.splitting import SplitRule

NAMES = ["ant", "café", "sea lion"]
PIXELS = np.random.RandomState(0).randint(256, size=(30, 6, 8, 3)).astype(np.uint8)
LABELS = np.repeat(np.arange(3), 10)
ROWS = {"train": [i for i in range(30) if i % 10 < 7], "test": [i for i in range(30) if i % 10 > 6]}
FILES = [f"{NAMES[label]}/{i % 10}.png" for i, label in enumerate(LABELS)]


def save(root, rows=range(30)):
    for i in rows:
        (path := Path(root, FILES[i])).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[i]).save(path)
    return Path(root)


def folders(train="train", test="test", root="d"):
    save(Path(root, train), ROWS["train"])
    return save(Path(root, test), ROWS["test"]).parent


def write(name, lines, encoding="utf-8", end="\n"):
    save(".")
    Path(name).write_bytes((end.join(lines) + end).encode(encoding))
    return name


def table(header="path,label,split", row="{0},{1},{2}", name="list.csv", **options):
    cells = ((FILES[i], NAMES[LABELS[i]], part, LABELS[i]) for part in ROWS for i in ROWS[part])
    return write(name, [header, *(row.format(*own) for own in cells)], **options)


def spaced_lists():
    for part, rows in ROWS.items():
        write(f"real_{part}.txt", [f"{FILES[i]} {LABELS[i]}" for i in rows])
    return "real_train.txt"


def npz():
    arrays = {f"{key}_{p}": a[ROWS[p]] for p in ROWS for key, a in (("x", PIXELS), ("y", LABELS))}
    np.savez("d.npz", class_names=NAMES, **arrays)
    return "d.npz"


def tensors(change=lambda x: x):
    whole = TensorDataset(change(torch.tensor(PIXELS).permute(0, 3, 1, 2)), torch.tensor(LABELS))
    whole.classes = NAMES
    return tuple(Subset(whole, rows) for rows in ROWS.values())


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ({"image": PIXELS[i], "label": NAMES[LABELS[i]]} for i in self.rows)


def image_folders(transform=None):
    return {part: ImageFolder(folders() / part, transform) for part in ROWS}


def hugging_face(rows=ROWS):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(img=datasets.Image(), fine_label=datasets.ClassLabel(names=NAMES))
    columns = {
        part: {"img": [Image.fromarray(PIXELS[i]) for i in own], "fine_label": LABELS[own]}
        for part, own in rows.items()
    }
    return datasets.DatasetDict(
        {part: datasets.Dataset.from_dict(own, features) for part, own in columns.items()}
    )


def parquet(pattern, source):
    for part, split in hugging_face().items():
        Path(pattern).parent.mkdir(parents=True, exist_ok=True)
        split.to_parquet(pattern.format(part))
    return source


def content(source, **options):
    benchmark = make_benchmark(source, n_experiences=2, **options)
    return benchmark.class_names, [
        [(y, x.numpy().tobytes()) for x, y, _ in task.dataset]
        for stream in (benchmark.train_stream, benchmark.test_stream)
        for task in stream
    ]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Keeps `datasets` offline, and its cache in the test's folder."""
    try:
        from datasets import config
    except ImportError:
        return
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(config, "HF_HUB_OFFLINE", True)


FORMS = {
    "train and test": folders,
    "train and val": lambda: folders("Train", "val"),
    "in an archive's folder": lambda: folders(root="outer/d").parent,
    "two paths": lambda: {"train": folders() / "train", "test": "d/test"},
    "csv": table,
    "csv with numbers": lambda: table("split,file_name,class_id", "{2},{0},{3}.0"),
    "csv with exponents": lambda: table(row="{0},{3}.00E+00,{2}"),
    "tsv": lambda: table("Label\tPath\tSplit", "{1}\t{0}\t{2}", "list.tsv"),
    "excel": lambda: table(
        "sep=;\r\nMy photos;;;\r\n;;;\r\n;Image path;Class;Set",
        ';"{0}"; {1} ;{2}',
        encoding="utf-8-sig",
        end="\r\n",
    ),
    "unicode text": lambda: table(
        "path\tlabel\tsplit", "{0}\t{1}\t{2}", "a.txt", encoding="utf-16"
    ),
    "spaced lists": spaced_lists,
    "bytes": tensors,
    "floats": lambda: tensors(lambda x: x / 255),
    "iterable": lambda: tuple(map(Streamed, ROWS.values())),
    "ImageFolder": image_folders,
    "ImageFolder of tensors": lambda: image_folders(transforms.ToTensor()),
    "DatasetDict": hugging_face,
    "formatted DatasetDict": lambda: hugging_face().with_format("torch"),
    "save_to_disk": lambda: hugging_face().save_to_disk("saved") or "saved",
    "parquet file": lambda: parquet("{}.parquet", "train.parquet"),
    "parquet folder": lambda: parquet("d/data/{}-00000-of-00001.parquet", "d"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_split_data_gives_the_same_benchmark(form):
    assert content(FORMS[form]()) == content(npz())


def test_a_hub_id_is_fetched_only_when_asked(monkeypatch):
    splits, asked = hugging_face(ROWS | {"extra": [0]}), []
    monkeypatch.setattr("datasets.load_dataset", lambda *name: asked.append(name) or splits)
    with pytest.raises(FileNotFoundError, match="hf:owner/name"):
        load_source("owner/name")
    assert content("hf:owner/name:small") == content("owner/name", download=True) == content(npz())
    assert asked == [("owner/name", "small"), ("owner/name",)]


UNSPLIT = {
    "csv": lambda: write("a.csv", [f"{file},{file.split('/')[0]}" for file in FILES]),
    "label first": lambda: write("a.csv", [f"{file.split('/')[0]};{file}" for file in FILES]),
    "windows paths": lambda: write(
        "a.txt", [f"{f} {i // 10}".replace("/", "\\") for i, f in enumerate(FILES)]
    ),
    "ImageFolder": lambda: ImageFolder("flat"),
    "only train": lambda: save("d/train").parent,
}


@pytest.mark.parametrize("form", UNSPLIT)
def test_each_form_of_unsplit_data_gets_the_same_split(form):
    expected = content(save("flat"), test_share=0.3)
    assert content(UNSPLIT[form](), test_share=0.3) == expected
    assert sum(map(len, expected[1][2:])) == 9


def test_unsplit_arrays_and_tables_are_split_too():
    np.savez("d.npz", x_train=PIXELS, y_train=LABELS)
    for data in ("d.npz", tensors()[0].dataset, hugging_face({"test": list(range(30))})):
        assert np.bincount(load_source(data).test.labels).tolist() == [2, 2, 2]


def test_a_source_can_be_loaded_whole():
    benchmark = make_benchmark(save("flat"), n_experiences=1, test_share=0)
    assert len(benchmark.train_stream[0].dataset) == 30
    assert len(benchmark.test_stream[0].dataset) == 0


def test_val_beside_test_is_the_validation_stream():
    root = folders()
    digests = make_benchmark(root).digest(), make_benchmark(root).content_digest
    (root / "val" / "ant").mkdir(parents=True)
    Image.fromarray(255 - PIXELS[0]).save(root / "val" / "ant" / "a.png")
    benchmark = make_benchmark(root)
    assert [y for task in benchmark.valid_stream for _, y, _ in task.dataset] == [0]
    assert benchmark.digest() == digests[0] and benchmark.content_digest != digests[1]


def test_a_class_named_train_is_no_split():
    (save("flat") / "ant").rename("flat/train")
    assert load_source("flat").class_names == ["café", "sea lion", "train"]
    with pytest.raises(ValueError, match="use test/ or val/"):
        load_source(folders(test="eval"))


def held_out(names, label="a", **rule):
    held = SplitRule(**rule).test_images([label] * len(names), names, map(str.encode, names))
    return {name for name, is_held in zip(names, held, strict=True) if is_held}


@pytest.mark.parametrize("share", [0.1, 0.2, 0.25, 0.3, 0.5, 0.7])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_files_never_change_sides_as_more_are_added(share, first):
    names = [f"image_{number:04}.jpg" for number in range(first, 90)]
    whole = held_out(names, test_share=share)
    for count in range(10, 90):
        held = held_out(names[:count], test_share=share)
        assert abs(len(held) - share * count) <= 1
        assert len(held ^ (whole & set(names[:count]))) <= first  # from 1, the share may need one


def test_a_split_is_stratified_seeded_and_nearly_stable_for_any_names():
    names = ["".join(own) for own in np.random.RandomState(0).choice(list("abcdef"), (300, 12))]
    held = held_out(names[:200])
    assert len(held) == 40 and held == held_out(names[:200][::-1])
    assert len(held & held_out(names[:200], seed=1)) < 20 > len(held & held_out(names[:200], "b"))
    for count in range(200, 300):
        before, after = held_out(names[:count]), held_out(names[: count + 1])
        assert len((before ^ after) - {names[count]}) <= 1


def test_our_split_keeps_copies_on_one_side():
    root = save("flat")
    for number in range(5):
        shutil.copy(root / "ant" / f"{number}.png", root / "ant" / f"copy{number}.png")
    for seed in range(5):
        source = load_source(root, split_seed=seed)
        train, test = ({s.images.content(i) for i in range(len(s))} for s in source.splits.values())
        assert not train & test and len(test) == 7


def test_a_copy_in_both_splits_is_named():
    shutil.copy(folders() / "train" / "ant" / "3.png", "d/test/ant/again.png")
    with pytest.raises(ValueError, match="again.png is a copy of.*3.png"):
        make_benchmark("d")
    assert len(load_source("d", allow_duplicates=True).test) == 10
    with pytest.warns(UserWarning, match="is a copy"):
        load_source((tensors()[0], tensors()[0]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ant/gone.png,ant,train", "Line 2 .*gone.png"),
        (",ant,train", "Line 2 .*no path"),
        ("ant/0.png,,train", "Line 2 .*0.png.*no label"),
        ("ant/0.png,-1,train", "no label"),
        ("ant/0.png,#REF!,train", "no label"),
        ("ant/0.png", "no label"),
        ("ant/0.png,bee,train", "had 'bee' before"),
        ("ant/0.png,ant,dev", "the split 'dev'"),
        ("ant/0.png,ant,test", "0.png is in both"),
        ("ant/0.png,ant, red,train", "more than 3 columns"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_source(table(f"path,label,split\n{line}"))


def test_a_list_that_cannot_be_understood_says_why():
    with pytest.raises(ValueError, match="needs a header.*'a,b,c'"):
        load_source(table("a,b,c"))
    with pytest.raises(ValueError, match="CSV UTF-8"):
        load_source(table(encoding="cp1252"))
    with pytest.raises(ValueError, match="both 'Ant' and 'ant'"):
        load_source(write("a.csv", ["ant/0.png,ant", "ant/1.png,Ant"]))


def test_folders_that_would_mislead_are_refused():
    with pytest.raises(ValueError, match="'café'.*only the image.*0.png"):
        load_source(save("flat", range(11)))
    Path(save("d", range(10)), "labels.csv").touch()
    with pytest.raises(ValueError, match="give d.labels.csv as the source"):
        load_source("d")


def test_datasets_that_would_mislead_are_refused():
    with pytest.raises(ValueError, match="Remove any normalisation"):
        load_source(tensors(lambda x: x / 128 - 1))
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="random transforms"):
        load_source(image_folders(transforms.RandomHorizontalFlip()))
    with pytest.raises(ValueError, match="one whole number"):
        load_source(TensorDataset(torch.tensor(PIXELS), torch.eye(3)[LABELS]))
    with pytest.raises(ValueError, match="Row 0 of the train table has no label"):
        load_source(hugging_face().map(lambda _: {"fine_label": -1}))


@pytest.mark.parametrize(
    ("name", "place", "archive"),
    [
        ("ImageNet-A", "imagenet-a", "ina.zip"),
        ("imagenet_r_pilot", "imagenet-r", "imagenet-r.zip"),
        ("ObjectNet", "objectnet", "objnet.tgz"),
        ("OmniBenchmark", "omnibenchmark", "omnibenchmark.zip"),
        ("VTAB", "vtab-cil/vtab", "vtab.zip"),
        ("CUB", "cub", "cub.zip"),
        ("Cars", "cars", "Stanford Cars"),
    ],
)
def test_the_suite_is_read_from_its_usual_folders(name, place, archive):
    with pytest.raises(FileNotFoundError, match=f"{archive}.*https.*root.{place}"):
        load_source(name, "root", download=True)
    folders(test="val", root=f"root/{place}")
    assert content(name, root="root") == content(npz())


def test_cars_is_read_as_torchvision_keeps_it():
    (root := Path("root/stanford_cars/devkit")).mkdir(parents=True)
    scipy.io.savemat(root / "cars_meta.mat", {"class_names": np.array(NAMES, dtype=object)})
    notes = root / "cars_train_annos.mat", root.parent / "cars_test_annos_withlabels.mat"
    for (part, rows), file in zip(ROWS.items(), notes, strict=True):
        save(root.parent / f"cars_{part}", rows)
        entries = [(FILES[i], LABELS[i] + 1) for i in rows]
        scipy.io.savemat(file, {"annotations": np.array(entries, [("fname", "O"), ("class", "O")])})
    assert content("cars", root="root") == content(npz())


DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]


def save_domains(pattern):
    """Writes six domains, of which the last lacks a class, and returns a row for each file."""
    random, rows = np.random.RandomState(0), []
    for domain in DOMAINS:
        for label, name in enumerate(NAMES[: 2 if domain == "sketch" else 3]):
            spelled = (
                name.upper().replace(" ", "_")
                if domain == "real" and "{spelled}" in pattern
                else name
            )
            for index, split in enumerate(["train"] * 4 + ["test"]):
                path = Path(pattern.format(**locals()), f"{index}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(random.randint(256, size=(4, 4, 3)).astype(np.uint8)).save(path)
                rows.append((path, label, split, domain))
    return rows


@pytest.mark.parametrize(
    "form", ["split first", "domain first", "sources", "column", "DomainNet", "DomainNet's path"]
)
def test_each_form_of_domains_gives_the_same_benchmark(form):
    def found(source, **options):
        benchmark = make_benchmark(source, "domain_incremental", **options)
        assert benchmark.task_domains == DOMAINS and benchmark.class_names == NAMES
        assert benchmark.task_classes == [[0, 1, 2]] * 5 + [[0, 1]]
        return benchmark.digest()

    save_domains("a/{domain}/{split}/{spelled}")
    expected = found("a")
    if form == "sources":
        assert found([f"a/{domain}" for domain in DOMAINS]) == expected
    elif form == "domain first":
        assert found(load_source("a", domain_folders=True)) == expected
    elif form == "split first":
        save_domains("b/{split}/{domain}/{spelled}")
        assert found("b") == expected
    else:
        rows = save_domains("domainnet/{domain}/{name}")
        lines = ["path,label,split,domain", *(",".join(map(str, row)) for row in rows)]
        Path("a.csv").write_text("\n".join(lines), "utf-8")
        for path, label, split, domain in rows:
            with Path(f"domainnet/{domain}_{split}.txt").open("a", encoding="utf-8") as file:
                file.write(f"{path.relative_to('domainnet')} {label}\n")
        source = {"column": "a.csv", "DomainNet": "DomainNet"}.get(form, "./domainnet")
        assert found(source, root=".") == expected


def test_unsplit_domains_are_split_within_each_class():
    save_domains("root/PACS/{domain}/{spelled}")
    benchmark = make_benchmark(
        "pacs", "domain_incremental", root="root", domains=["sketch", "real"]
    )
    assert [len(task.dataset) for task in benchmark.train_stream] == [8, 12]
    assert [len(task.dataset) for task in benchmark.test_stream] == [2, 3]
    with pytest.warns(UserWarning, match="domain_folders=False"):
        assert make_benchmark("root/PACS").class_names == NAMES
    assert make_benchmark("root/PACS", domain_folders=False).class_names == DOMAINS
