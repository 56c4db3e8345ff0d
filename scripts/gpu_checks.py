"""Run every GPU check, in under 10 minutes. Exits with 1 if one fails or a target is missed.

Usage: python scripts/gpu_checks.py [--out FOLDER] [--profile]

`--profile` also times the trainer without graphs, in float32 and with torch.compile.
`--rehearse` walks through the same steps on the CPU at a tiny size, to check the script itself.
"""

import argparse
import itertools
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
    "no-graphs": ["--no-graphs"],
    "float32": ["--precision", "float32"],
    "compiled": ["--compile"],
}
LEARNED = ("policy_loss", "value_loss", "entropy", "approx_kl")
POOL_RATE = """
import sys, time, numpy as np, envwire
count, seconds, rates = int(sys.argv[1]), float(sys.argv[2]), []
options = dict(envs_per_worker="auto", frame_stack=1, copy=False)  # No more work than in training.
with envwire.make("pong", count, seed=0, **options) as pool:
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
        self.size = [
            "--num-envs=2",
            "--rollout-steps=4",
            "--epochs=1",
            "--total-steps=24",
        ] * rehearse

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

    def train(self, name, seconds, *flags):
        """Return the rows of a run's log. `clock` counts from the start of the command."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        began, folder = time.time(), self.out / name
        flags += ("--out", folder, "--time-limit-s", seconds)
        command = ["-m", "envwire", "train", "pong", "--graphs", *self.device, *self.size, *flags]
        if not self.python(seconds + 60, *command):
            return []
        log, rows = EventAccumulator(str(folder), {"scalars": 0}).Reload(), {}
        for tag in log.Tags()["scalars"]:
            for event in log.Scalars(tag):
                row = {"steps": event.step, "clock": event.wall_time - began}
                rows.setdefault(event.step, row)[tag] = event.value
        return [rows[steps] for steps in sorted(rows)]

    def pool_rate(self):
        from envwire.trainer.runs.settings import ATARI_ON_GPU

        count, seconds = (2, 0.2) if self.rehearse else (ATARI_ON_GPU["num_envs"], 2)
        return float(self.python(30, "-c", POOL_RATE, count, seconds) or 0)

    def run(self, profile):
        # A machine's speed drifts, so the pool is measured on both sides of the run.
        rates = [self.pool_rate()]
        rows = self.train("pong", TARGET_S)
        rates.append(self.pool_rate())
        report = {"pool_steps_per_second": rates, "training": speed_of(rows)}
        speed = report["training"].get("steps_per_second")
        report["share_of_pool"] = speed / max(rates) if speed and all(rates) else None
        reached = next((row for row in rows if row.get("return", 0) >= TARGET_SCORE), {})
        report["seconds_to_target"] = reached.get("clock")
        report["steps_to_target"] = reached.get("steps")

        again = self.train("again", 3)
        report["updates_repeated"] = len(again) * same_learning(again, rows[: len(again)])
        games = ["--games", 1, "--max-steps", 20] if self.rehearse else ["--games", 32]
        games += ["--num-envs", games[1]]
        output = self.python(
            35, "-m", "envwire", "eval", self.out / "pong", "--json", *games, *self.device
        )
        report["evaluation"] = output and json.loads(output)
        tests = self.python(90, "-m", "pytest", "-q", "-rs", "tests/trainer/test_gpu.py")
        report["tests_passed"] = bool(tests) and " passed" in tests

        # Which of these pay on this GPU. They get the time that is left, and fail nothing.
        for name, flags in VARIANTS.items():
            if profile and self.deadline - time.monotonic() > 20:
                rows = self.train(name, 45 if name == "compiled" else 5, *flags)
                report[name] = speed_of(rows[len(rows) // 2 :])  # Without the warming up.
        return report | {"missed": missed(report)}


def speed_of(rows):
    """Return the rate by the clock, so with logs and checkpoints, and the shares of that time."""
    if len(rows) < 2:
        return {}
    first, last = rows[0], rows[-1]
    took_s = last["clock"] - first["clock"]
    speed = {"steps_per_second": (last["steps"] - first["steps"]) / took_s}
    for name in (name for name in first if name.startswith("share/")):
        spent = (b[name] * (b["seconds"] - a["seconds"]) for a, b in itertools.pairwise(rows))
        speed[name] = sum(spent) / took_s
    return speed


def same_learning(ours, theirs):
    learned = [[[row[name] for name in LEARNED] for row in rows] for rows in (ours, theirs)]
    return learned[0] == learned[1]


def missed(report):
    seconds, share = report["seconds_to_target"], report["share_of_pool"]
    met = {
        "the GPU tests pass": report["tests_passed"],
        "a second run repeats the first": report["updates_repeated"],
        "the checkpoint can be evaluated": report["evaluation"],
        f"Pong reaches +{TARGET_SCORE} within {TARGET_S} s": seconds and seconds <= TARGET_S,
        f"training runs at {TARGET_SHARE:.0%} of the pool's rate": share and share >= TARGET_SHARE,
    }
    return [target for target, holds in met.items() if not holds]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="An empty folder for the runs and report.json.")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    flags = parser.parse_args()

    import torch

    if not (flags.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so no check was run.")
    out = (flags.out or Path(tempfile.mkdtemp(prefix="envwire-gpu-"))).absolute()
    out.mkdir(parents=True, exist_ok=True)
    device = "cpu" if flags.rehearse else torch.cuda.get_device_name()
    report = {"device": device, "cores": len(os.sched_getaffinity(0)), "torch": torch.__version__}
    report |= {"folder": str(out)} | Checks(out, flags.rehearse).run(flags.profile)
    (out / "report.json").write_text(json.dumps(report, indent=2))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["missed"]))


if __name__ == "__main__":
    main()
