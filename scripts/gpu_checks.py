"""Run the GPU tests, the many-core benchmark and the timed runs of Pong, in under 10 minutes.

The figures and plots go to a folder. Exits with 1 if a check fails or a target is missed.
"""

import argparse
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from envwire.system import host

ROOT = Path(__file__).resolve().parents[1]
BUDGET_S, TARGET_SCORE = 560, 18
# By name: the seconds in which Pong should reach that score, and the game's settings.
RUNS = {"plain": (60, ["-o", "preset=envpool"]), "sticky": (180, [])}
VARIANTS = {  # What --profile times, to tell what pays on this GPU.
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
        self.out, self.rehearse = out, rehearse
        self.deadline = time.monotonic() + BUDGET_S
        self.flags = ["--recipe=fast", f"--seed={seed}", "--total-steps=100000000"]
        self.flags += ["--device=cuda"]
        if rehearse:
            self.flags += ["--device=cpu", "--num-envs=2", "--rollout-steps=4", "--total-steps=32"]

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
        """Return the rows of a run's log, whose `clock` counts from the start of the command."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        with tempfile.TemporaryDirectory() as folder:
            began, flags = time.time(), (*flags, "--out", folder, "--time-limit-s", seconds)
            if not self.python(seconds + 45, "-m", "envwire", "train", "pong", *self.flags, *flags):
                return []
            shutil.copy(Path(folder, "curve.png"), self.out / f"{name}.png")
            log, rows = EventAccumulator(folder, {"scalars": 0}).Reload(), {}
            for tag in log.Tags()["scalars"]:
                for event in log.Scalars(tag):
                    row = {"steps": event.step, "clock": event.wall_time - began}
                    rows.setdefault(event.step, row)[tag] = event.value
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
        again = self.train("sticky-again", 2, *flags)
        (self.out / "sticky-again.png").unlink(missing_ok=True)
        return report | {"updates_repeated": len(again) * same_learning(again, rows[: len(again)])}

    def tests(self):
        output = self.python(110, "-m", "pytest", "-q", "-rs", "tests/trainer/test_gpu.py")
        return {"tests_passed": bool(output) and " passed" in output}

    def bench(self):
        flags = ["--sections=large,scaling,batches", "--slices=4", "--slice-seconds=0.15"]
        flags += ["--contenders=limit,emulator,ale-async,envwire-auto,envwire-async", "--no-tune"]
        flags += ["--large-envs=4", "--slices=2"] if self.rehearse else ["--large-envs=256"]
        files = ["--save", self.out / "bench.json", "--plot", self.out / "bench.png"]
        return {"benchmarked": bool(self.python(120, "-m", "envwire", "bench", *flags, *files))}

    def profile(self):
        report = {}
        for name, flags in VARIANTS.items():
            rows = self.train("profile", 60 if name == "compiled" else 8, *flags)
            report[name] = speed_of(rows[len(rows) // 2 :])  # Without the warming up.
        (self.out / "profile.png").unlink(missing_ok=True)
        return {"profile": report}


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
    """Name what failed, of the parts that ran."""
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
