"""Run the benchmarks and print their tables. Finished rows are kept, so a run resumes."""

import argparse
import importlib
from pathlib import Path

from harness import Session, timed

import tagi_cy as tg

NAMES = ["training", "quality", "covariance", "latency", "products", "approximation"]
NAMES += ["kriging_accuracy", "accuracy", "regression", "surrogate_speed", "studies"]
NAMES += ["sampled_speed", "uncertainty", "convolution", "images", "cluster", "exported"]
NAMES += ["sweep", "interfaces", "scaling", "variances", "tolerance", "real_data"]
NAMES += ["calibration", "reliability", "optimisation", "campaigns", "imported", "extrapolation"]
NAMES += ["features"]
QUICK = ["kriging_accuracy", "extrapolation", "training", "covariance", "latency", "sampled_speed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument(
        "--quick", action="store_true", help="a small part of each, by default of the main ones"
    )
    parser.add_argument("--fresh", action="store_true", help="measure finished rows again")
    parser.add_argument("--data", type=Path, help="folder of UCI .npz files")
    parser.add_argument("--runs", type=Path, help="folder of tables of runs, as .npz files")
    parser.add_argument("--images", type=Path, help="folder of MNIST's or CIFAR-10's files")
    parser.add_argument("--networks", nargs="+", help="of the image networks (default: all)")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    tg.show_config()
    session = Session(
        options.results,
        options.quick,
        options.fresh,
        options.data,
        options.runs,
        options.images,
        options.networks,
    )
    for name in options.names or (QUICK if options.quick else NAMES):
        seconds = timed(lambda name=name: importlib.import_module(name).main(session))[1]
        print(f"\n({name} took {seconds:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
