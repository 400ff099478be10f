"""Whether `fpq check` passes healthy training runs, and fails harmed ones in the right place.

    python benchmarks/alarms.py [--folder DIR]

It takes about ten minutes on two cores. With --folder the logs are kept, and later runs only judge
them. It exits with 1 if any verdict is wrong.
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from pathlib import Path

import torch

import fpqcli
from training_runs import RUNS, Run, train


def trained(number: int, folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ["FPQ_NUM_THREADS"] = "1"
    if not (log := folder / str(number)).exists():
        with warnings.catch_warnings(action="ignore"):
            train(number, draft := log.with_suffix(".draft"))
        draft.rename(log)


def judged(run: Run, log: Path) -> tuple[bool, str]:
    """A planted fault must lead the alarms, and be dated to within two watched steps."""
    report = fpqcli.check(log)
    alarms = [change for change in report.document["changes"] if change["alarm"]]
    if not alarms:
        return report.passed == (run.fault is None), "passed" if report.passed else "failed"
    first = alarms[0]
    lead = f"{first['name']}.{first['role']}: {first['signal']} from {first['step']}"
    said = f"{len(alarms)} alarms, led by {lead}"
    is_placed = not run.layer or (
        first["name"].endswith(run.layer) and abs(first["step"] - run.start) <= 2 * run.every
    )
    return bool(run.fault) and is_placed and not report.passed, said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.folder or Path(scratch)).mkdir(exist_ok=True)
        with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
            pool.starmap(trained, [(number, folder) for number in range(len(RUNS))], 1)
        results = [judged(run, folder / str(number)) for number, run in enumerate(RUNS)]
    for number, (run, (is_right, said)) in enumerate(zip(RUNS, results, strict=True)):
        what = " ".join(map(str, filter(None, (run.fault or "healthy", run.layer))))
        print(f"{number:2} {'ok   ' if is_right else 'WRONG'} {run.model}, {what}: {said}")
    for parity, half in enumerate(("that set the rule", "held out")):
        for kind in ("healthy", "harmed"):
            pairs = list(zip(RUNS, results, strict=True))[parity::2]
            rights = [right for run, (right, _) in pairs if (kind == "harmed") == bool(run.fault)]
            print(f"Of the {kind} runs {half}, {sum(rights)} of {len(rights)} are right.")
    raise SystemExit(not all(is_right for is_right, _ in results))


if __name__ == "__main__":
    main()
