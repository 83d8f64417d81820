"""Runs each RL example on three seeds, and draws their learning curves: python benchmarks/buffers_curves.py LOGS

A run whose output is in the folder LOGS is not repeated. Needs matplotlib.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
EXAMPLES = {"ppo": ("PPO, CartPole-v1", 475), "dqn": ("DQN, CartPole-v1", 475), "sac": ("SAC, Pendulum-v1", -250)}


def output_of(name: str, seed: int, logs: Path) -> str:
    log = logs / f"{name}-{seed}.out"
    if not log.exists():
        command = [sys.executable, ROOT / "examples" / "rl" / f"{name}.py", "--seed", str(seed)]
        log.write_text(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)
    return log.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path)
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "assets" / "learning-curves.svg")
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "curves", "font.size": 9})
    figure, panels = pyplot.subplots(1, 3, figsize=(9, 2.6), layout="constrained")
    for panel, (name, (title, target)) in zip(panels, EXAMPLES.items(), strict=True):
        for seed in range(3):
            printed = output_of(name, seed, args.logs)
            steps, returns = zip(*re.findall(r"step (\d+): return (\S+)", printed), strict=True)
            panel.plot([int(step) / 1000 for step in steps], list(map(float, returns)), label=f"seed {seed}")
            print(f"{name}, seed {seed}. {printed.splitlines()[-1]}")
        panel.axhline(target, color="grey", linestyle=":", label="target")
        panel.set(title=title, xlabel="thousands of environment steps")
    panels[0].set_ylabel("evaluation return")
    panels[-1].legend(frameon=False)
    figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
