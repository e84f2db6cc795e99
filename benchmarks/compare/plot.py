"""Draws the comparison from the files that `run --json` writes. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

ENGINES = {
    "core_engine": ("core-engine", "#1f5fbf"),
    "llama_cpp": ("llama.cpp", "#e08a1e"),
    "openvino": ("OpenVINO", "#7a9e7e"),
    "transformers": ("transformers", "#b0b0b0"),
}
BAR = 0.21


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("results", nargs="+", metavar="TITLE=FILE.json")
    args = parser.parse_args()
    rows = -(-len(args.results) // 2)
    figure, panels = pyplot.subplots(rows, 2, figsize=(11, 3.2 * rows), sharey=True, layout="constrained")
    for panel, result in zip(panels.flat, args.results, strict=False):
        title, _, file = result.rpartition("=")
        rates = json.loads(Path(file).read_text())
        workloads = list(rates["core_engine"])
        best = [max(rates[name][workload] for name in rates if name != "core_engine") for workload in workloads]
        for place, (name, row) in enumerate(rates.items()):
            label, colour = ENGINES[name]
            places = [index + BAR * (place - (len(rates) - 1) / 2) for index in range(len(workloads))]
            ratios = [row[workload] / peer for workload, peer in zip(workloads, best, strict=True)]
            bars = panel.bar(places, ratios, BAR, color=colour, label=label)
            panel.bar_label(bars, [f"{rate:.1f}" if rate < 100 else f"{rate:.0f}" for rate in row.values()], fontsize=7)
        panel.set(title=title, xticks=range(len(workloads)), xticklabels=workloads)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("ratio to the best peer (labels: tokens a second)", fontsize=10)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
