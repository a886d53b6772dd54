"""Measures each chunk mode on the bundled policy: prints the table in chunking.md, and draws its plot.

Arguments are passed on to `flower-vla eval`.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

MODES = ("sync", "async", "average", "rtc")
DELAYS_MS = (0, 100, 200)
TITLES = {
    "success_rate": "Success rate",
    "time_to_finish_s": "Time to finish (s)",
    "seam_jerk_m_s3": "Jerk at chunk seams (m/s³)",
}


def measure(mode: str, delay_ms: int) -> list[float]:
    options = ["--episodes=50", "--seed=100", f"--mode={mode}", f"--delay-ms={delay_ms}", "--json", *sys.argv[1:]]
    figures = json.loads(subprocess.check_output([sys.executable, "-m", "flower_vla_ros", "eval", *options]))
    row = [figures[key] for key in TITLES]
    print("| `{}` | {} | {:.2f} | {:.2f} | {:.0f} |".format(mode, delay_ms, *row), flush=True)
    return row


if __name__ == "__main__":
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(TITLES))
    for mode, marker in zip(MODES, "s^Do", strict=True):
        columns = zip(*(measure(mode, delay_ms) for delay_ms in DELAYS_MS), strict=True)
        for panel, values in zip(panels, columns, strict=True):
            panel.plot(DELAYS_MS, values, marker=marker, fillstyle="none", label=mode)
    for panel, title in zip(panels, TITLES.values(), strict=True):
        panel.set(title=title, xlabel="Added delay (ms)", xticks=DELAYS_MS, ylim=(0, 1.05 * panel.get_ylim()[1]))
    panels[0].legend()
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
