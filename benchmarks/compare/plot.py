"""Draws the comparison from the file that `run --json` writes. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

from benchmarks.compare.workloads import LIMIT, OURS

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
    row = next(row for rows in table.values() for row in rows.values())
    peer = next((name for rates in row.values() for name in rates if name not in (OURS, LIMIT)), None)
    if not peer:
        parser.error(f"{args.results} has no rate of a peer; time more than the batch with llama-bench")
    timed = [workload for workload, rates in row.items() if peer in rates]
    figure, panels = pyplot.subplots(len(table), figsize=(10, 2.8 * len(table)), layout="constrained", squeeze=False)
    for panel, (weights, rows) in zip(panels.flat, table.items(), strict=True):
        for place, workload in enumerate(timed):
            label, colour = WORKLOADS[workload]
            ratios = [row[workload][OURS] / row[workload][peer] for row in rows.values()]
            places = [index + BAR * (place - (len(timed) - 1) / 2) for index in range(len(rows))]
            panel.bar_label(panel.bar(places, ratios, BAR, color=colour, label=label), fmt="%.2f", fontsize=7)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title="16 bits" if weights == "16" else weights, xticks=range(len(rows)), xticklabels=list(rows))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel(f"tokens a second, as a ratio to {peer.replace('_', '.')}'s", fontsize=10)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
