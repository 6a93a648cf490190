"""Draw which classes arrive when, in four kinds of stream over scikit-learn's digits.

    python examples/realistic_streams.py --out streams.png

Each of these benchmarks can be trained on like any other of Avalanche's.
"""

import argparse

from matplotlib.figure import Figure

from avalanche_realistic.benchmarks import draw_stream, make_benchmark

STREAMS = {
    "Separate tasks": {},
    "Blurry boundaries": {"setting": "blurry", "blurry": 0.5},
    "A long tail": {"imbalance": 0.05, "tail": "ordered"},
    "Returning classes": {"repeats": 2},
}


def main(arguments=None):
    """Save the picture, and return the benchmarks by their titles."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="streams.png")
    args = parser.parse_args(arguments)

    benchmarks = {title: make_benchmark("digits", **options) for title, options in STREAMS.items()}
    figure = Figure(figsize=(13, 7), layout="constrained")
    for axes, (title, benchmark) in zip(
        figure.subplots(2, 2).flat, benchmarks.items(), strict=True
    ):
        draw_stream(benchmark, axes=axes).set_title(title)
    figure.savefig(args.out)
    print(f"The picture is {args.out}")
    return benchmarks


if __name__ == "__main__":
    main()
