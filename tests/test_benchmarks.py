import pickle
import random
from itertools import chain

import numpy as np
import pytest
import torch
from avalanche.models import MTSimpleMLP, SimpleMLP
from avalanche.training import Replay
from helpers import colour_benchmark, colour_source, naive, train_and_test

from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.benchmarks.assignment import DISJOINT_SETTINGS as SETTINGS
from avalanche_realistic.benchmarks.assignment import assign_classes


def sources():
    return [colour_source("a", classes=3), colour_source("b", classes=6, size=12, train=5)]


def samples(stream):
    return sorted((y, x.numpy().tobytes()) for task in stream for x, y, _ in task.dataset)


def test_seed_1993_gives_the_order_of_the_papers():
    tasks = assign_classes([0] * 100, "traditional", n_experiences=6, order=1993, first_task=50)
    assert tasks[0][:5] == [68, 56, 78, 8, 23]
    assert list(map(len, tasks)) == [50, 10, 10, 10, 10, 10]


@pytest.mark.parametrize("seed", range(30))
def test_no_class_is_lost_and_only_one_setting_mixes_sources(seed):
    draw = random.Random(seed)
    origins = [s for s in range(draw.randint(2, 5)) for _ in range(draw.randint(1, 9))]
    count = draw.randint(origins[-1] + 1, len(origins))
    for setting in SETTINGS:
        wanted = origins[-1] + 1 if setting == "cross_domain" else count
        tasks = assign_classes(origins, setting, n_experiences=wanted, order=seed)
        assert sorted(chain(*tasks)) == list(range(len(origins)))
        assert len(tasks) == wanted and all(tasks)
        if setting == "category_randomized":
            assert len(tasks[0]) - len(tasks[-1]) in (0, 1)
        else:
            assert all(len({origins[c] for c in task}) == 1 for task in tasks)


def test_every_setting_holds_the_same_samples_under_the_same_ids():
    found = [samples(make_benchmark(sources(), setting).train_stream) for setting in SETTINGS]
    assert len(found[0]) == 3 * 11 + 6 * 5
    assert found[0] == found[1] == found[2]


def test_category_randomized_mixes_sources_and_follows_the_seed():
    first, again, other = (
        make_benchmark(sources(), "category_randomized", seed=s) for s in (0, 0, 1)
    )
    assert first.task_classes == again.task_classes != other.task_classes
    assert {first.class_sources[c] for c in first.task_classes[0]} == {"a", "b"}


def test_equal_names_are_told_apart_by_source():
    assert make_benchmark(sources()).class_names[2:7:2] == ["blue (a)", "green (b)", "yellow"]


def test_the_global_random_state_is_untouched():
    def state():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        )

    before = state()
    samples(make_benchmark(sources(), "category_randomized", shots=2, validation=0.2).valid_stream)
    assert state() == before


def test_validation_images_leave_the_training_stream():
    whole, cut = colour_benchmark(train=10), colour_benchmark(train=10, validation=0.2)
    assert len(samples(cut.valid_stream)) == 8 * 2
    assert sorted(samples(cut.train_stream) + samples(cut.valid_stream)) == samples(
        whole.train_stream
    )


def test_shots_and_per_class_limits():
    few = colour_benchmark(shots=2, full_first_task=True)
    assert [len(task.dataset) for task in few.train_stream] == [33, 4, 2, 4]
    first = colour_benchmark(per_class=(3, 1))
    assert samples(first.train_stream) == samples(colour_benchmark(train=3).train_stream)
    assert len(samples(first.test_stream)) == 8


def test_an_experience_knows_its_classes():
    task = colour_benchmark(task_aware=True).train_stream[1]
    assert (task.classes_in_this_experience, task.previous_classes) == ([0, 6], [5, 2, 7])
    assert (task.future_classes, task.task_label, task.dataset[0][2]) == ([3, 4, 1], 1, 1)
    assert colour_benchmark().train_stream[1].task_label == 0


def test_permuted_tasks_share_classes_and_shuffle_train_and_test_alike():
    source = colour_source(train=4, test=4)
    object.__setattr__(source, "test", source.train)
    benchmark = make_benchmark(source, n_experiences=3, permuted=True)
    assert benchmark.task_classes == [list(range(8))] * 3
    first, second = (benchmark.train_stream[t].dataset[0][0] for t in (0, 1))
    assert not torch.equal(first, second)
    assert torch.equal(first.flatten().sort().values, second.flatten().sort().values)
    assert torch.equal(second, benchmark.test_stream[1].dataset[0][0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setting": "cross-domain"}, "Did you mean 'cross_domain'"),
        ({"setting": "cross_domain", "n_experiences": 3}, "has 2 tasks"),
        ({"n_experiences": 10}, "2 to 9 experiences"),
        ({"n_experiences": 0}, "2 to 9 experiences"),
        ({"task_sizes": [3, 5]}, "do not divide"),
        ({"task_sizes": [4, 5]}, "would mix sources"),
        ({"class_order": [0, 1, 1]}, "each id from 0 to 8 once"),
        ({"class_order": [0, 3, 1, 2, 4, 5, 6, 7, 8]}, "keep each source"),
        ({"first_task": 5}, "first_task=5"),
        ({"shots": 6}, "has 5 training images"),
        ({"per_class": (0, 1)}, "per_class must be at least 1"),
        ({"validation": 20}, "share"),
    ],
)
def test_impossible_benchmarks_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_benchmark(sources(), **options)


def test_upstream_replay_learns_our_benchmark():
    model, benchmark = SimpleMLP(8, 768, 128, drop_rate=0), colour_benchmark()
    evaluator = naive(model).evaluator
    optimizer, loss = torch.optim.Adam(model.parameters(), 0.001), torch.nn.CrossEntropyLoss()
    strategy = Replay(
        model=model,
        optimizer=optimizer,
        criterion=loss,
        train_mb_size=10,
        train_epochs=30,
        evaluator=evaluator,
    )
    assert train_and_test(strategy, benchmark).mean_accuracy(3) > 0.9


def test_an_upstream_multi_head_model_learns_a_task_aware_benchmark():
    strategy = naive(MTSimpleMLP(768, 32), lr=0.003, train_epochs=10)
    matrix = train_and_test(strategy, colour_benchmark(task_aware=True))
    assert min(matrix.accuracy(task, task) for task in range(4)) > 0.9


@pytest.mark.parametrize("given", [True, False])
def test_similar_classes_go_together_or_apart(given):
    source = colour_source()
    for split in (source.train, source.test):  # four shades, with two classes of each
        split.images.pixels[:] = (split.labels % 4 * 60)[:, None, None, None]
    options = (
        {"groups": list("abcdabcd")} if given else {"class_features": lambda x: x.mean((2, 3))}
    )
    together = make_benchmark(source, n_experiences=4, assignment="together", **options)
    apart = make_benchmark(source, n_experiences=2, assignment="apart", **options)
    assert sorted(map(sorted, together.task_classes)) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert [sorted(c % 4 for c in task) for task in apart.task_classes] == [[0, 1, 2, 3]] * 2
    assert together.train_passes == 0


@pytest.mark.parametrize("assignment", ["together", "apart"])
def test_an_assignment_keeps_every_class_and_the_tasks_sizes(assignment):
    benchmark = colour_benchmark(assignment=assignment)
    assert benchmark.n_classes_per_exp == [3, 2, 1, 2]
    assert sorted(benchmark.classes_order) == list(range(8))


def test_the_content_digest_follows_the_data_and_not_the_draw():
    digest = make_benchmark(sources()).content_digest
    drawn = make_benchmark(sources(), "category_randomized", seed=3, shots=2, validation=0.2)
    assert drawn.content_digest == digest
    for part in ("train", "test"):
        changed = sources()
        getattr(changed[1], part).images.pixels[0, 0, 0, 0] ^= 1
        assert make_benchmark(changed).content_digest != digest
