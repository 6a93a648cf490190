"""Sweeps on a stand-in for Slurm, whose jobs the tests run from submitit's own files."""

import os
from pathlib import Path

import pytest
import torch
from helpers import result, save_npz
from submitit.core.utils import DelayedSubmission

from avalanche_realistic.cli import main
from avalanche_realistic.experiments import run as running
from avalanche_realistic.experiments.sweep import slurm

PROGRAMS = {
    "sbatch": 'n=$(($(ls scripts | wc -l) + 1)); cp "$1" scripts/$n; echo Submitted batch job $n',
    "squeue": "cat queue",
    "srun": "",
}


@pytest.fixture
def submit(monkeypatch):
    """Queues a sweep, and returns all batch scripts so far."""
    Path("bin").mkdir(), Path("scripts").mkdir(), Path("queue").touch()
    for name, body in PROGRAMS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    monkeypatch.setattr(running, "draw", lambda *_: None)

    def queue(lines, *flags):
        common = f"{{data: {save_npz('a.npz')}, backbone: mlp, experiences: 2}}"
        Path("s.yaml").write_text(f"common: {common}\nmethods: ['test_search:Fragile']\n{lines}")
        assert main(["sweep", "s.yaml", "--slurm", "--no-report", "--out", "o", *flags]) == 0
        return [path.read_text() for path in sorted(Path("scripts").iterdir())]

    return queue


def job(name):
    return DelayedSubmission.load(Path("o/slurm", f"{name}_submitted.pkl"))


@pytest.mark.parametrize(
    ("written", "present", "absent"),
    [
        ("{}", ["--gres=gpu:1", "--cpus-per-task=4", "--mem=32G", "--time=1440"], []),
        ("{gpus_per_node: 2, mem-per-cpu: 4G}", ["--gpus-per-node=2"], ["--gres", "--mem="]),
        ("{gpus: 0, cpus_per_task: 9}", ["--cpus-per-task=9"], ["--gpus", "--gres"]),
        ("{time: 12:00:00}", ["--time=720\n"], []),
        ("{time: 30:00}", ["--time=30\n"], []),
        ("{time: '1-00:00:00'}", ["--time=1440\n"], []),
    ],
)
def test_jobs_ask_for_what_they_need(submit, written, present, absent):
    (script,) = submit(f"slurm: {written}")
    assert all(flag in script for flag in present) and not any(flag in script for flag in absent)
    assert isinstance(job(1)._timeout_min, int)  # submitit multiplies it when it requeues
    assert job(1)._checkpoint_function().args[1] == ("cuda" if "gpus: 0" not in written else None)


@pytest.mark.parametrize("time", ["noon", 0, "1:2:3:4", 1.5])
def test_a_bad_time_is_refused(time):
    with pytest.raises(ValueError, match="minutes"):
        slurm.minutes(time)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_job_without_its_gpu_fails_for_slurm_and_for_the_report(submit):
    submit("")
    with pytest.raises(RuntimeError, match="'cuda' cannot be used"):
        job(1).result()
    assert len(list(Path("o").glob("*/error.txt"))) == 1


def test_large_sweeps_are_split_and_nothing_is_queued_twice(submit, monkeypatch):
    monkeypatch.setattr(slurm, "_LARGEST_ARRAY", 3)
    first, second = submit("seeds: [0, 1, 2, 3, 4]", "--device", "cpu")
    assert "--array=0-2%" in first and "--array=0-1%" in second and "gpu" not in first
    job("1_0").result()
    Path("queue").write_text("1_1\n2_0\n2_1\n99\n")  # 1_2 was cancelled
    assert len(submit("seeds: [0, 1, 2, 3, 4]", "--device", "cpu")) == 3
    job(3).result()
    assert sorted(
        result(p.parent)["settings"]["seed"] for p in Path("o").glob("*/result.json")
    ) == [0, 2]


@pytest.mark.parametrize("adaptive", [False, True])
def test_final_runs_wait_for_their_search(submit, adaptive):
    lines = "search: {options.rate: [0, 0.5]}\nseeds: [0, 1]\nslurm: {gpus: 0}\n"
    lines += "tuning: {stop_early: 1}" * adaptive
    *_, last = submit(lines)
    assert ("afterany:1:2\n" if adaptive else "afterany:1\n") in last
    names = ["1_0", "1_1", *(["2", "3_0", "3_1"] if adaptive else ["2_0", "2_1"])]
    Path("queue").write_text("\n".join(names))
    assert submit(lines)[-1] == last
    with pytest.raises(RuntimeError, match="no winner"):
        job(names[-1]).result()
    for name in names:
        job(name).result()
    finals = [result(path.parent)["settings"] for path in Path("o").glob("*/result.json")]
    assert [settings["options"]["rate"] for settings in finals] == [0.5, 0.5]
    Path("queue").write_text("")
    assert submit(lines)[-1] == last
