"""Draws the comparison from the file that `run --json` writes. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

WORKLOADS = {
    "decode": ("decode", "#1f5fbf"),
    "prefill": ("prefill of 512", "#e08a1e"),
    "long": ("prefill of 4,000", "#b5651d"),
    "batch": ("batch of 8", "#7a9e7e"),
}
BAR = 0.21


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    table = json.loads(args.results.read_text())
    figure, panels = pyplot.subplots(len(table), figsize=(10, 2.8 * len(table)), layout="constrained", squeeze=False)
    for panel, (weights, rows) in zip(panels.flat, table.items(), strict=True):
        for place, (workload, (label, colour)) in enumerate(WORKLOADS.items()):
            ratios = [row[workload]["core_engine"] / row[workload]["llama_cpp"] for row in rows.values()]
            places = [index + BAR * (place - (len(WORKLOADS) - 1) / 2) for index in range(len(rows))]
            panel.bar_label(panel.bar(places, ratios, BAR, color=colour, label=label), fmt="%.1f", fontsize=8)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title="16 bits" if weights == "16" else weights, xticks=range(len(rows)), xticklabels=list(rows))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("tokens a second, as a ratio to llama.cpp's", fontsize=10)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
