"""Blurry, long-tailed, repeating and domain-incremental streams, and their invariants."""

import random
from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from helpers import upstream_benchmark

from avalanche_realistic.benchmarks import (
    ArrayImages,
    Source,
    Split,
    class_counts,
    draw_stream,
    make_benchmark,
)


def source(counts, name="a", names=None, test=2):
    """A class-sorted source. Each image's three bytes spell its row, and whether it is a test."""
    splits = []
    for part, labels in enumerate(np.repeat(range(len(counts)), n) for n in (counts, test)):
        rows = np.arange(len(labels))
        pixels = np.stack([rows // 256, rows % 256, rows * 0 + part], 1).astype(np.uint8)
        splits.append(Split(ArrayImages(pixels[:, None, None]), labels))
    return Source(name, *splits, names or [f"{name}{label}" for label in range(len(counts))])


def tasks(benchmark, stream="train"):
    """The (label, row) of every image, read from its pixels."""
    found = []
    for task in benchmark.task_images[stream]:
        pixels, labels = task.batch(range(len(task)))
        rows = pixels[:, 0, 0, 0].long() * 256 + pixels[:, 1, 0, 0]
        found.append(list(zip(labels.tolist(), rows.tolist(), strict=True)))
    return found


def images(benchmark, stream="train"):
    return sorted(chain(*tasks(benchmark, stream)))


def plain_si_blurry(labels, count, n, m, seed):
    """The published steps, with percentages."""
    generator, classes = torch.Generator().manual_seed(seed), max(labels) + 1

    def mix(items):
        return [items[i] for i in torch.randperm(len(items), generator=generator)]

    def cut(total):
        ends = [0, *sorted(torch.randint(total, (count - 1,), generator=generator).tolist()), total]
        return [slice(ends[t], ends[t + 1]) for t in range(count)]

    order, d = mix(range(classes)), count * (classes * n // 100 // count)
    kinds = [[group[part] for part in cut(len(group))] for group in (order[:d], order[d:])]
    fixed, loose = ([[i for i, y in enumerate(labels) if y in own] for own in k] for k in kinds)
    if not all(a or b for a, b in zip(fixed, loose, strict=True)):
        return None
    quotas = [part.stop - part.start for part in cut(sum(map(len, loose)) * m // 100)]
    pool = mix([i for own, q in zip(loose, quotas, strict=True) for i in own[:q]])
    result = []
    for t, q in enumerate(quotas):
        result.append(mix(fixed[t] + loose[t][q:] + pool[:q]))
        pool = pool[q:]
    return result


@pytest.mark.parametrize(("n", "m"), [(50, 10), (29, 58)])
def test_a_blurry_stream_is_si_blurrys_image_for_image(n, m):
    data, compared = source([6] * 100), 0
    for seed in range(1, 6):
        if expected := plain_si_blurry(data.train.labels.tolist(), 5, n, m, seed):
            benchmark = make_benchmark(data, "blurry", 5, seed, disjoint=n / 100, blurry=m / 100)
            assert [[row for _, row in task] for task in tasks(benchmark)] == expected
            compared += 1
    assert compared >= 4 and not benchmark.has_boundaries


@pytest.mark.parametrize("seed", range(60))
def test_any_combination_uses_each_image_once_and_tests_a_class_where_it_first_comes(seed):
    draw = random.Random(seed)
    data = [source([draw.randint(2, 12) for _ in range(draw.randint(2, 7))], n) for n in "ab"]
    classes = sum(len(own.class_names) for own in data)
    shared = {"imbalance": draw.choice([None, 0.1]), "validation": draw.choice([0, 0.3])}
    options = shared | {
        "repeats": draw.choice([0, 1, 3]),
        "n_experiences": draw.randint(2, classes),
    }
    setting = draw.choice(["blurry", "blurry", "traditional", "category_randomized"])
    if setting == "blurry":
        options |= {"disjoint": draw.choice([0, 0.5, 1]), "blurry": draw.choice([0, 0.3, 1])}
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    benchmark = make_benchmark(data, setting, seed=seed, **options)
    assert torch.equal(state[0], torch.get_rng_state()) and all(
        state[1] == np.random.get_state()[1]
    )

    plain = make_benchmark(data, seed=seed, **shared)
    for stream in plain.task_images:
        assert images(benchmark, stream) == images(plain, stream)
    assert benchmark.content_digest == make_benchmark(data).content_digest
    assert tasks(benchmark) == tasks(make_benchmark(data, setting, seed=seed, **options))
    assert len(benchmark.train_stream) == options["n_experiences"] and all(tasks(benchmark))
    for train, test in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        assert set(train.classes_in_this_experience) == set(train.dataset.targets)
        new = set(train.classes_in_this_experience) - set(train.previous_classes)
        assert set(test.dataset.targets) == set(test.classes_in_this_experience) == new
    if not options["repeats"]:
        staying = int(classes * options.get("disjoint", 1)) // len(tasks(benchmark))
        least = staying * len(tasks(benchmark)) if options.get("blurry") else classes
        assert ((class_counts(benchmark) > 0).sum(1) == 1).sum() >= least


def test_long_tailed_cifar_100_has_the_papers_images_in_both_scenarios():
    data = source([500] * 100)
    ordered = make_benchmark(data, imbalance=0.01, tail="ordered", first_task=50, n_experiences=6)
    shuffled = make_benchmark(data, imbalance=0.01, class_order=1993, seed=4)
    legacy, expected = np.random.RandomState(0), []
    for label in range(100):
        legacy.shuffle(rows := np.arange(500) + 500 * label)
        expected += [(label, row) for row in rows[: int(500 * 0.01 ** (label / 99))]]
    assert images(ordered) == images(shuffled) == sorted(expected) and len(expected) == 10_847
    assert ordered.classes_order == list(range(100)) and shuffled.classes_order[:2] == [68, 56]
    assert images(ordered, "test") == images(make_benchmark(data), "test")
    assert ordered.class_groups == {
        "head": list(range(34)),
        "middle": list(range(34, 67)),
        "tail": list(range(67, 100)),
    }


def test_a_longer_tail_is_a_subset_and_keeps_every_class():
    data = source([20] * 7)
    found = [images(make_benchmark(data, imbalance=ratio)) for ratio in (None, 1, 0.3, 0.001)]
    assert found[0] == found[1] and set(found[1]) > set(found[2]) > set(found[3])
    assert list(Counter(label for label, _ in found[3]).values()) == [20, 6, 2, 1, 1, 1, 1]
    assert make_benchmark(data).class_groups is None


def test_an_ordered_tail_follows_a_given_order():
    order = [2, 0, 1]
    benchmark = make_benchmark(
        source([3, 16, 16]), imbalance=0.25, tail="ordered", class_order=order
    )
    assert class_counts(benchmark).sum(0).tolist() == [16, 3, 4]  # the second has no 8 to keep
    assert benchmark.class_groups == {"head": [2], "middle": [1], "tail": [0]}


def test_classes_return_with_equal_shares_of_their_images():
    counts = class_counts(make_benchmark(source([12] * 5), repeats=2, class_order="natural"))
    assert [row[row > 0].tolist() for row in counts] == [[4, 4, 4]] * 3 + [[6, 6], [12]]
    assert (counts > 0).argmax(1).tolist() == [0, 1, 2, 3, 4]


def domains():
    return [
        source([5, 6, 7], "photos", ["sea lion", "dog", "cat"]),
        source([8, 1, 4], "sketches", ["Cat", "owl", "Sea_Lion"]),
    ]


def test_domains_share_class_ids_by_name():
    benchmark = make_benchmark(domains(), "domain_incremental")
    assert benchmark.class_names == ["sea lion", "dog", "cat", "owl"]
    assert class_counts(benchmark).tolist() == [[5, 4], [6, 0], [7, 8], [0, 1]]
    assert tasks(benchmark, "test")[1] == [(0, 4), (0, 5), (2, 0), (2, 1), (3, 2), (3, 3)]
    assert benchmark.content_digest == make_benchmark(domains(), "cross_domain").content_digest


def test_domains_combine_with_validation_shots_and_a_long_tail():
    def counts(**options):
        return class_counts(make_benchmark(domains(), "domain_incremental", **options)).T.tolist()

    assert counts(validation=0.25) == [[4, 4, 5, 0], [3, 0, 6, 1]]
    assert counts(shots=2, full_first_task=True) == [[5, 6, 7, 0], [2, 0, 2, 1]]
    assert counts(imbalance=1 / 8) == [[5, 2, 1, 0], [4, 0, 1, 1]]
    assert counts(per_class=(3, 1), domains=["sketches", "photos"]) == [[3, 0, 3, 1], [3, 3, 3, 0]]


def test_digits_match_across_sources_but_letters_keep_their_case():
    digits = [source([2], n, [f"{n} 7"]) for n in ("handwritten digit", "street house number")]
    assert make_benchmark(digits, "domain_incremental").class_names == ["digit 7"]
    letters = [source([2, 3], "a", ["x", "X"]), source([4], "b", ["X"])]
    assert class_counts(make_benchmark(letters, "domain_incremental")).tolist() == [[2, 0], [3, 4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setting": "domain_incremental", "sources": [source([2]), source([2], "b")]}, "no other"),
        ({"setting": "domain_incremental", "sources": source([2])}, "at least two domains"),
        ({"setting": "domain_incremental", "n_experiences": 3}, "one task for each"),
        ({"setting": "domain_incremental", "domains": ["foto"]}, "Did you mean 'photos'"),
        ({"setting": "domain_incremental", "repeats": 1}, "cannot take repeats"),
        ({"domains": ["photos"]}, "no training image in the domains"),
        ({"setting": "blurry", "disjoint": 50}, "share from 0 to 1"),
        ({"setting": "blurry", "task_aware": True}, "cannot take task_aware"),
        ({"setting": "blurry", "n_experiences": 7}, "1 to 6 experiences"),
        ({"blurry": 0.3}, "needs the setting 'blurry'"),
        ({"imbalance": 100}, "give 0.01"),
        ({"tail": "ordered"}, "needs an imbalance"),
        ({"repeats": -1}, "at least 0"),
        ({"test_share": 20, "sources": "digits"}, "test_share is a share"),
    ],
)
def test_impossible_streams_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_benchmark(**{"sources": domains()} | options)


def test_stock_avalanche_runs_on_a_stream_with_an_empty_test_experience():
    benchmark = make_benchmark(source([9] * 6), "blurry", 4, disjoint=0, blurry=1)
    assert [] in tasks(benchmark, "test")
    model = SimpleMLP(6, 3, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    strategy = Naive(model=model, optimizer=optimizer, evaluator=EvaluationPlugin(loggers=[]))
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    assert strategy.clock.train_iterations == 54


@pytest.mark.parametrize("api", ["nc", "class_incremental"])
def test_any_benchmark_can_be_drawn(api, tmp_path):
    axes = draw_stream(upstream_benchmark(api), tmp_path / "a.png", title="$ of {")
    cells = axes.images[0].get_array()
    assert cells.argmax(1).tolist() == [0, 0, 0, 1, 1, 2, 3, 3] and cells.sum() == 88
    assert [label.get_text() for label in axes.get_yticklabels()] == list("25706314")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
