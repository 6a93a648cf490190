"""Sources saved as lists of paths and labels: CSV, TSV, or lines with a space between the two."""

import codecs
import csv
import io
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from avalanche_realistic.benchmarks.records import (
    SPLIT_WORDS,
    Record,
    cell_text,
    find_columns,
    split_named,
    to_source,
)
from avalanche_realistic.benchmarks.source import Source
from avalanche_realistic.benchmarks.splitting import SplitRule

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])", re.IGNORECASE)
_MOST_TITLE_ROWS = 20
_IMAGE_PATH = re.compile(r".+\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[bgp]m)", re.IGNORECASE)
Rows = list[tuple[int, list[str]]]  # each with its line number


def sibling_lists(path: Path) -> list[tuple[str, Path]]:
    """Return the files whose names differ from this one's only in the split that they name.

    So ``real_train.txt`` brings ``real_test.txt``. A file that has no training list among them is
    a whole data set.
    """
    found = []
    if SPLIT_IN_NAME.search(path.name):
        for other in sorted(path.parent.iterdir()):
            if SPLIT_IN_NAME.sub("/", other.name) == SPLIT_IN_NAME.sub("/", path.name):
                found.append((SPLIT_WORDS[SPLIT_IN_NAME.findall(other.name)[-1].lower()], other))
    return found if any(split == "train" for split, _ in found) else [("train", path)]


def domain_lists(folder: Path) -> dict[str, Path]:
    """Return the ``<domain>_train.txt`` files of a folder that is laid out as DomainNet is."""
    found = {p.name.removesuffix("_train.txt"): p for p in sorted(folder.glob("*_train.txt"))}
    return {domain: path for domain, path in found.items() if (folder / domain).is_dir()}


def list_records(files: list[tuple[str, Path]], domain: str = "") -> list[Record]:
    """Read lists, each of which is given with the split of its rows that name none."""
    return [record for split, path in files for record in _read(path, split, domain)]


def read_domain_lists(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read each domain's ``<domain>_train.txt`` and ``<domain>_test.txt``."""
    found = (list_records(sibling_lists(path), own) for own, path in domain_lists(folder).items())
    return to_named_source(name, [record for records in found for record in records], rule)


def to_named_source(name: str, records: list[Record], rule: SplitRule) -> Source:
    """Make a source. Numbered classes are named after their folders, if each has its own."""
    folders = defaultdict(set)
    for record in records:
        folders[record.label].add(
            record.image.parent.name if isinstance(record.image, Path) else ""
        )
    names = {
        label: min(own) for label, own in folders.items() if label.isdecimal() and len(own) == 1
    }
    if len(set(names.values())) < max(len(folders), 2) or any(map(str.isdecimal, names.values())):
        return to_source(name, records, rule)
    renamed = [record._replace(label=names[record.label]) for record in records]
    return to_source(name, renamed, rule, [names[label] for label in sorted(names, key=int)])


def _read(path: Path, split: str, domain: str) -> list[Record]:
    rows, columns, width = _table(path)
    records, labels = [], dict[Path, str]()
    for line, cells in rows:
        where = f"Line {line} of {path}"
        if any(cells[width:]):
            raise ValueError(
                f"{where} has more than {width} columns: {cells}. Put quotes around a value that "
                "holds the separator."
            )
        values = {
            role: cells[place] if place < len(cells) else "" for role, place in columns.items()
        }
        image = _locate(values["image"], path, where)
        where = f"{where} ({values['image']})"
        label = cell_text(_plain_number(values["label"]), "label", where)
        if labels.setdefault(image, label) != label:
            raise ValueError(f"{where} has the label {label!r}, but had {labels[image]!r} before.")
        own_split = split_named(values["split"], where) if "split" in values else split
        own_domain = cell_text(values["domain"], "domain", where) if "domain" in values else domain
        records.append(Record(image, label, own_split, own_domain))
    _refuse_two_spellings(path, {(record.domain, record.label) for record in records})
    _refuse_two_spellings(path, {("", record.domain) for record in records})
    return records


def _plain_number(cell: str) -> str | float:
    """Undo a spreadsheet's formatting of a whole number, such as ``3,00`` or ``3E+00``."""
    is_formatted = re.fullmatch(r"-?\d+([.,]0+|([.,]\d+)?[eE]\+\d\d)", cell)
    return float(cell.replace(",", ".")) if is_formatted else cell


def _refuse_two_spellings(path: Path, names: set[tuple[str, str]]) -> None:
    seen: dict[tuple[str, str], str] = {}
    for group, name in sorted(names):
        other = seen.setdefault((group, name.casefold()), name)
        if other != name and len(name) > 1:  # single letters are classes in both cases
            raise ValueError(
                f"{path} has both {other!r} and {name!r}. Spell them alike if they are the same, "
                "or rename one."
            )


def _table(path: Path) -> tuple[Rows, dict[str, int], int]:
    """Return the rows below the header, the place of each column, and the number of columns."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}. Save it as CSV UTF-8.") from error
    tables = [_rows(text, separator, path) for separator in ",\t;| "]
    for rows in tables:
        for place, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
            columns = find_columns(cells)
            if {"image", "label"} <= columns.keys():
                return [row for row in rows[place + 1 :] if row[1] != cells], columns, len(cells)
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    spaced = [
        (n, re.split(r"(?<=\.\w{3})\s+|(?<=\.\w{4})\s+", line, maxsplit=1)) for n, line in lines
    ]
    for rows in (*tables[:-1], spaced):
        first = [cell for cell in rows[0][1] if cell] if rows else []
        for place in (0, 1) if len(first) == 2 else ():
            if _IMAGE_PATH.fullmatch(first[place]):
                return rows, {"image": place, "label": 1 - place}, 2
    raise ValueError(
        f"{path} needs a header that names the columns path and label, and optionally split and "
        "domain, or else just an image's path and its label on each line. It begins with "
        f"{lines[0][1][:100] if lines else ''!r}."
    )


def _rows(text: str, separator: str, path: Path) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"Cannot read line {reader.line_num} of {path}: {error}.") from error
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("# ")]


def _locate(written: str, path: Path, where: str) -> Path:
    """Find a listed file, whichever system wrote its path. It is relative to the list."""
    if not written:
        raise ValueError(f"{where} has no path. Fill it in, or remove the line.")
    portable = written.replace("\\", "/")
    for form in (written, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))):
        if (file := path.parent / Path(form).expanduser()).is_file():
            return file
    raise FileNotFoundError(
        f"{where} names {written}, but there is no file {path.parent / portable}. "
        "A path is absolute, or relative to the list's folder."
    )
