"""Whole studies through the command line: what --jobs saves, and what a search costs.

    python benchmarks/studies.py jobs cifar10.npz
    python benchmarks/studies.py search cifar100.npz

Times are wall-clock, from the command's start to its end, so the machine must be otherwise idle.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def timed(folder, name, command, content, *flags):
    """Run a recipe or sweep with a cold cache. Return its seconds and its accuracy matrices."""
    (file := folder / f"{name}.yaml").write_text(json.dumps(content))
    places = ["--out", folder / name, "--cache", folder / f"{name}-cache"]
    line = [sys.executable, "-m", "avalanche_realistic", command, file, *places, *flags]
    all_cores = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    started = time.perf_counter()
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL, env=all_cores)
    seconds = time.perf_counter() - started
    results = (folder / name).rglob("result.json")
    return seconds, {p.parent.name: json.loads(p.read_text())["accuracy_matrix"] for p in results}


def jobs(folder, args):
    """Three methods, three rates and three seeds on small networks, with the report."""
    study = {
        "common": {"data": args.data, "per_class": args.per_class or [100, 30], "online": True},
        "methods": [
            {"method": name, "backbone": args.backbone or "alexnet5"}
            for name in ("finetune", "lwf", "er_ace")
        ],
        "search": {"optimizer.lr": [0.001, 0.003, 0.01]},
        "seeds": [0, 1, 2],
    }
    count = str(args.jobs)
    serial, expected = timed(folder, "serial", "sweep", study, "--jobs", "1")
    parallel, found = timed(folder, "parallel", "sweep", study, "--jobs", count)
    print(f"{len(found)} runs: one job {serial:.0f} s, {count} jobs {parallel:.0f} s")
    print(
        f"{serial / parallel:.2f}x sooner (target 1.5); identical: {found == expected}", flush=True
    )
    threaded, _ = timed(folder, "threaded", "sweep", study, "--threads", count)
    print(f"one job on {count} threads {threaded:.0f} s: {threaded / parallel:.2f}x")
    return serial / parallel >= 1.5 and found == expected


def search(folder, args):
    """Twenty settings of a frozen method's head and the winner's final run, against one run."""
    run = {"method": "strata", "data": args.data, "per_class": args.per_class or [20, 5]}
    run |= {"experiences": 10, "online": True} | (
        {"backbone": args.backbone} if args.backbone else {}
    )
    grid = {"options.shrinkage": [round(0.01 * 1.5**step, 4) for step in range(20)]}
    single, _ = timed(folder, "single", "run", run)
    whole, found = timed(
        folder, "search", "sweep", {"methods": [run], "search": grid}, "--no-report"
    )
    print(f"one run {single:.0f} s; {len(found) - 1} trials and the final run {whole:.0f} s")
    print(f"{whole / single:.2f} runs (target 1.5)")
    return whole / single <= 1.5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=("jobs", "search"))
    parser.add_argument("data", nargs="+")
    parser.add_argument("--per-class", metavar="TRAIN,TEST")
    parser.add_argument("--backbone", help="By default alexnet5 for jobs, and ViT-B/16 for search.")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        return 0 if {"jobs": jobs, "search": search}[args.study](Path(scratch), args) else 1


if __name__ == "__main__":
    raise SystemExit(main())
