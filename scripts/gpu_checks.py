"""Run the GPU tests, the many-core benchmark and the timed runs of Pong, in under 10 minutes.

The figures and plots go to a folder. Exits with 1 if a check fails or a target is missed.
"""

import argparse
import csv
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from envwire.system import host

ROOT = Path(__file__).resolve().parents[1]
BUDGET_S, TARGET_SCORE = 570, 18
# For each training run: the seconds in which Pong should reach TARGET_SCORE, and its flags.
RUNS = {"plain": (60, ["-o", "preset=envpool"]), "sticky": (180, [])}
VARIANTS = {  # `--only profile` times these, to show which optimizations help on this GPU.
    "usual": [],
    "no-overlap": ["--no-overlap"],
    "no-graphs": ["--no-graphs"],
    "float32": ["--precision=float32"],
    "one-group": ["--groups=1"],
    "compiled": ["--compile"],
}
LEARNED = ("policy_loss", "value_loss", "entropy", "approx_kl")
PARTS = ("pong", "tests", "bench")


class Checks:
    def __init__(self, out, seed, rehearse):
        self.out, self.rehearse, self.log = out, rehearse, out / "log.txt"
        self.deadline = time.monotonic() + BUDGET_S
        self.flags = ["--recipe=fast", f"--seed={seed}", "--total-steps=100000000"]
        self.flags += ["--device=cuda"]
        if rehearse:
            self.flags += ["--device=cpu", "--num-envs=2", "--rollout-steps=4", "--total-steps=32"]

    def python(self, limit_s, *words, should_stop=lambda: False):
        """Run Python with the arguments `words`, and return whether it succeeded within `limit_s`.

        The output goes to log.txt. The process gets SIGTERM once `should_stop()` returns True.
        """
        deadline = min(time.monotonic() + limit_s * (5 if self.rehearse else 1), self.deadline)
        command = [sys.executable, *map(str, words)]
        with self.log.open("a") as log:
            for file in (log, sys.stderr):
                print("$", *command, file=file, flush=True)
            process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=ROOT, start_new_session=True
            )
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                if should_stop():
                    process.terminate()
                    should_stop = bool  # Always False from now on, so the signal is sent once.
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        return process.wait() == 0

    def train(self, name, seconds, *flags):
        """Train on Pong, and return the log's rows. `clock` is the seconds since the launch."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        with tempfile.TemporaryDirectory() as folder:
            began, limits = time.time(), ("--out", folder, "--time-limit-s", seconds)
            command = ["-m", "envwire", "train", "pong", *self.flags, *flags, *limits]
            finished = self.python(seconds + 45, *command, should_stop=lambda: has_won(folder))
            if name and Path(folder, "curve.png").exists():
                shutil.copy(Path(folder, "curve.png"), self.out / f"{name}.png")
            log, rows = EventAccumulator(folder, {"scalars": 0}).Reload(), {}
            for tag in log.Tags()["scalars"]:
                for event in log.Scalars(tag):
                    row = {"steps": event.step, "clock": event.wall_time - began}
                    rows.setdefault(event.step, row)[tag] = event.value
        if not finished and len(rows) < 3 and "--no-graphs" not in self.flags:
            self.flags.append("--no-graphs")
            return self.train(name, seconds, *flags)
        return [rows[steps] for steps in sorted(rows)]

    def pong(self):
        report = {}
        for name, (seconds, flags) in RUNS.items():
            rows = self.train(name, seconds + 10, *flags)
            reached = next((row for row in rows if row.get("return", 0) >= TARGET_SCORE), {})
            report[name] = speed_of(rows) | {"seconds_to_target": reached.get("clock")}
            report[name]["curve"] = [
                [row["clock"], row["steps"], row.get("return")] for row in rows
            ]
        again = self.train(None, 2, *flags)
        report["updates_repeated"] = len(again) * same_learning(again, rows[: len(again)])
        left_out = re.findall(r"(?:Training|Going on) without .*", self.log.read_text())
        return report | {"flags": self.flags, "left_out": sorted(set(left_out))}

    def tests(self):
        flags = ["-v", "-rs", "-k", "[cpu]" if self.rehearse else "not [cpu"]
        return {
            "tests_passed": self.python(90, "-m", "pytest", *flags, "tests/trainer/test_gpu.py")
        }

    def bench(self):
        flags = ["--sections=large,scaling,batches", "--slices=4", "--slice-seconds=0.15"]
        flags += ["--contenders=limit,emulator,ale-async,envwire-auto,envwire-async", "--no-tune"]
        flags += ["--large-envs=4", "--slices=2"] if self.rehearse else ["--large-envs=256"]
        files = ["--save", self.out / "bench.json", "--plot", self.out / "bench.png"]
        return {"benchmarked": self.python(120, "-m", "envwire", "bench", *flags, *files)}

    def profile(self):
        report = {}
        for name, flags in VARIANTS.items():
            rows = self.train(None, 60 if name == "compiled" else 8, *flags)
            report[name] = speed_of(rows[len(rows) // 2 :])  # Without the warming up.
        return {"profile": report}


def has_won(folder):
    if not (path := Path(folder, "progress.csv")).exists():
        return False
    scores = [row["return"] for row in csv.DictReader(path.read_text().splitlines())]
    return any(float(score or 0) >= TARGET_SCORE for score in scores[:-1])


def speed_of(rows):
    """Return steps per second of wall time, logging and saving included, and each phase's share."""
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
    """Return the targets that were missed, among the parts that ran."""
    claims = {
        "tests_passed": "the GPU tests pass",
        "benchmarked": "the benchmark runs",
        "updates_repeated": "a second run repeats the first",
    }
    failed = [claim for key, claim in claims.items() if not report.get(key, True)]
    for name, (limit_s, _) in RUNS.items():
        if name in report and (report[name]["seconds_to_target"] or 1e9) > limit_s:
            failed.append(f"{name} Pong reaches +{TARGET_SCORE} within {limit_s} s")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "profile"], default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, at a tiny size.")
    flags = parser.parse_args()

    import torch

    if not (flags.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so no check was run.")
    (out := flags.out.absolute()).mkdir(parents=True, exist_ok=True)
    device = "cpu" if flags.rehearse else torch.cuda.get_device_name()
    report = {"device": device, "cores": host.usable_cores(), "torch": torch.__version__}
    checks = Checks(out, flags.seed, flags.rehearse)
    checks.python(60, "-m", "envwire", "compile", "pong", "breakout")
    for part in flags.only:
        report |= getattr(checks, part)()
        report["missed"] = missed(report)
        (out / "report.json").write_text(json.dumps(report))
    for name in RUNS.keys() & report.keys():
        del report[name]["curve"]
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["missed"]))


if __name__ == "__main__":
    main()
