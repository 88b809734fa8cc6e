"""The planner's predictions beside the real mesh: python -m benchmarks.planner_check

It measures a profile and a Poisson load that is no part of it. `--runs` adds the sweeps that
`benchmarks.goodput --save` kept.
"""

import argparse
import subprocess
import tempfile
from itertools import combinations, groupby
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.goodput import FLEETS, MODEL, TARGETS, Sweep, sweep
from kvmesh.cli.plan import plannable_shape
from kvmesh.planning.bounds import Bounds
from kvmesh.planning.load import poisson
from kvmesh.planning.profile import Measured
from kvmesh.planning.search import evaluate, simulate
from kvmesh.planning.simulation import Study
from kvmesh.planning.table import figure, table
from kvmesh.shapes import Layout
from tests.support.processes import KVMESH

LOAD, RATES = poisson([(100, 20)] * 30, seed=1), (1.5, 2.25, 3.4)
TOLERANCE, TIE = 0.2, 1.1


def beside(measured, predicted):
    return f"{figure(measured)} / {figure(predicted)} ({predicted / measured - 1:+.0%})"


def compare_latencies(sweeps, study):
    rows, errors = [], {"ttft_ms": [], "tpot_ms": []}
    for one in sweeps:
        for real in one.points(TARGETS["loose"]):
            simulated = simulate(study(one, TARGETS["loose"]), one.fleet, real.rate_rps)
            rows.append([one.name, str(one.fleet), figure(real.rate_rps)])
            for name, found in errors.items():
                pair = getattr(real, name).p50, getattr(simulated, name).p50
                rows[-1].append(beside(*pair))
                found.append(abs(pair[1] / pair[0] - 1))
    print(table(["LOAD", "LAYOUT", "RATE", "MEDIAN TTFT", "MEDIAN TPOT"], rows))
    return errors


def compare_goodput(sweeps, study):
    rows, errors, orders = [], [], []
    for name, group in groupby(sweeps, lambda one: one.name):
        group = list(group)
        for kind, targets in TARGETS.items():
            pairs = []
            for one in group:
                own = study(one, targets)
                bound = Bounds(own, {Layout(): own.replica(Layout())}).of(one.fleet)
                (side, real), predicted = (
                    one.goodput(targets),
                    evaluate(own, one.fleet, bound).goodput,
                )
                shown = f"{side}{figure(real)} / {figure(predicted)}"
                rows.append(
                    [name, kind, str(one.fleet), shown if side else beside(real, predicted)]
                )
                errors += [] if side else [abs(predicted / real - 1)]
                pairs.append((real, predicted))
            orders += [
                (a[0] > b[0]) == (a[1] > b[1])
                for a, b in combinations(pairs, 2)
                if not 1 / TIE < a[0] / b[0] < TIE
            ]
    print(table(["LOAD", "TARGET", "LAYOUT", "GOODPUT"], rows))
    print(
        f"{sum(orders)} of the {len(orders)} pairs of layouts over 10% apart are in the same order"
    )
    return errors


def check(sweeps, profile):
    shape = plannable_shape(MODEL)
    hardware = Measured.read(str(profile), shape)

    def study(one, targets):
        return Study(shape, hardware, one.load, targets)

    print("Each cell is measured / predicted.")
    errors = compare_latencies(sweeps, study) | {"goodput": compare_goodput(sweeps, study)}
    for name, found in errors.items():
        print(
            f"{name}: {sum(error <= TOLERANCE for error in found)} of {len(found)} within 20%; "
            f"median error {median(found or [0]):.0%}, worst {max(found, default=0):.0%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the profile and the new runs")
    arguments = parser.parse_args()
    sweeps = []
    if arguments.runs:
        sweeps = msgspec.json.decode(arguments.runs.read_bytes(), type=list[Sweep])
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        subprocess.run(
            [*KVMESH, "profile", MODEL, folder / "profile.json", "--device=cpu"], check=True
        )
        own = [sweep("Poisson", LOAD, fleet, RATES) for fleet in FLEETS]
        (folder / "runs.json").write_bytes(msgspec.json.encode(own))
        check(sweeps + own, folder / "profile.json")


if __name__ == "__main__":
    main()
