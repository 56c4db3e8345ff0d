"""Run every GPU check, in under 10 minutes. Exits with 1 if one fails or a target is missed.

Usage: python scripts/gpu_checks.py [--out FOLDER]

`--rehearse` walks through the same steps on the CPU at a tiny size, to check the script itself.
"""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET_SCORE, TARGET_S, TARGET_SHARE = 18, 300, 0.7
BUDGET_S = 580
VARIANTS = {
    "float32": ["--precision", "float32"],
    "bfloat16": ["--precision", "bfloat16"],
    "compiled": ["--precision", "bfloat16", "--compile"],
}
POOL_RATE = """
import sys, time, numpy as np, envwire
count, seconds, rates = int(sys.argv[1]), float(sys.argv[2]), []
with envwire.make("pong", count, seed=0, envs_per_worker="auto", copy=False) as pool:
    pool.reset()
    actions = np.random.default_rng(0).integers(6, size=(1000, count))
    for groups in (1, 2):  # The pool's rate is the better of stepping together and in turn.
        parts = [np.arange(group, count, groups) for group in range(groups)]
        began, steps = time.monotonic(), 0
        for ids in parts:
            pool.send(actions[0, ids], ids)
        while time.monotonic() - began < seconds:
            steps += 1
            for ids in parts:
                pool.recv(ids)
                pool.send(actions[steps % 1000, ids], ids)
        rates.append(steps * count / (time.monotonic() - began))
        for ids in parts:
            pool.recv(ids)
print(max(rates))
"""


class Checks:
    def __init__(self, out, rehearse):
        self.out, self.rehearse = out, rehearse
        self.deadline = time.monotonic() + BUDGET_S
        self.device = ["--device", "cpu" if rehearse else "cuda"]
        self.size = ["--num-envs", "2", "--rollout-steps", "4", "--epochs", "1"] * rehearse

    def python(self, limit_s, *words):
        """Return the output of a command, or None if it fails or overruns its share of the time."""
        limit_s = min(limit_s * (5 if self.rehearse else 1), self.deadline - time.monotonic())
        command = [sys.executable, *map(str, words)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, cwd=ROOT, start_new_session=True
        ) as process:
            try:
                output = process.communicate(timeout=limit_s)[0]
            except subprocess.TimeoutExpired:
                output = f"Stopped after {limit_s:.0f} s: {' '.join(command):.200}"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        print(output.strip(), file=sys.stderr)
        return None if process.returncode else output

    def train(self, name, seconds, limit_s, *flags):
        """Return the rows of a run's log, and how long the whole command took."""
        began, folder = time.monotonic(), self.out / name
        flags += ("--out", folder, "--time-limit-s", 1 if self.rehearse else seconds)
        if not self.python(
            limit_s, "-m", "envwire", "train", "pong", *self.device, *self.size, *flags
        ):
            return [], 0
        with (folder / "progress.csv").open() as file:
            rows = [{k: float(v or "nan") for k, v in row.items()} for row in csv.DictReader(file)]
        return rows, time.monotonic() - began

    def run(self):
        from envwire.trainer.settings import ATARI_ON_GPU

        report = {}
        count, seconds = (2, 0.2) if self.rehearse else (ATARI_ON_GPU["num_envs"], 4)
        output = self.python(30, "-c", POOL_RATE, count, seconds)
        report["pool_steps_per_second"] = pool_rate = output and float(output)

        # The learning rate has to reach 0 in time, so the run is sized to the machine.
        total = int(min(10_000_000, TARGET_SHARE * (pool_rate or 1e5) * (TARGET_S - 30)))
        rows, took_s = self.train("pong", TARGET_S - 20, TARGET_S + 15, "--total-steps", total)
        report["training"] = speed_of(rows)
        start_s = took_s - rows[-1]["seconds"] if rows else 0  # All the overhead counts.
        reached = [start_s + row["seconds"] for row in rows if row["return"] >= TARGET_SCORE]
        report["seconds_to_target"] = min(reached, default=None)
        report["share_of_pool"] = None
        if rows and pool_rate:
            report["share_of_pool"] = rows[-1]["steps"] / rows[-1]["seconds"] / pool_rate

        games = ["--games", 1, "--max-steps", 20] if self.rehearse else ["--games", 16]
        output = self.python(
            35, "-m", "envwire", "eval", self.out / "pong", "--json", *games, *self.device
        )
        report["evaluation"] = output and json.loads(output)
        tests = self.python(90, "-m", "pytest", "-q", "-rs", "tests/test_gpu.py")
        report["tests_passed"] = bool(tests) and " passed" in tests

        # Which of these pay on this GPU. They get the time that is left, and fail nothing.
        report["profile"] = {
            name: speed_of(self.train(name, 45 if name == "compiled" else 5, 90, *flags)[0])
            for name, flags in list(VARIANTS.items())[: 1 if self.rehearse else None]
            if self.deadline - time.monotonic() > 20
        }
        return report | {"missed": missed(report)}


def speed_of(rows):
    """Return the means over the later half of a run, which leaves out its warming up."""
    rows = rows[len(rows) // 2 :]
    names = [name for row in rows[:1] for name in row if name.startswith(("share_", "steps_per"))]
    return {name: sum(row[name] for row in rows) / len(rows) for name in names}


def missed(report):
    seconds, share = report["seconds_to_target"], report["share_of_pool"]
    met = {
        "the GPU tests pass": report["tests_passed"],
        "the checkpoint can be evaluated": report["evaluation"],
        f"Pong reaches +{TARGET_SCORE} within {TARGET_S} s": seconds and seconds <= TARGET_S,
        f"training runs at {TARGET_SHARE:.0%} of the pool's rate": share and share >= TARGET_SHARE,
    }
    return [target for target, holds in met.items() if not holds]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="An empty folder for the runs and report.json.")
    parser.add_argument("--rehearse", action="store_true")
    flags = parser.parse_args()

    import torch

    if not (flags.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so no check was run.")
    out = (flags.out or Path(tempfile.mkdtemp(prefix="envwire-gpu-"))).absolute()
    out.mkdir(parents=True, exist_ok=True)
    device = "cpu" if flags.rehearse else torch.cuda.get_device_name()
    report = {"device": device, "cores": len(os.sched_getaffinity(0)), "torch": torch.__version__}
    report |= {"folder": str(out)} | Checks(out, flags.rehearse).run()
    (out / "report.json").write_text(json.dumps(report, indent=2))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["missed"]))


if __name__ == "__main__":
    main()
