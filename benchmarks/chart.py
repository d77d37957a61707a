"""Draws the headline figures."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.arena import FLOOR, OURS, SAME_HOST
from benchmarks.tables import CLIENTS, JOURNALED, Outcomes
from benchmarks.workload import Case

CASES = {
    "Look up 1,024 keys": Case("find", 1024),
    "Look up 64 keys": Case("find", 64),
    "Look up one key": Case("find", 1),
    "Overwrite 1,024 keys": JOURNALED,
}
_COLOURS = {OURS: "#1f6feb", FLOOR: "#d0d7de"}


def draw(outcomes: Outcomes, path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle("Median microseconds a call on one host; shorter is better", fontsize=11)
    grid = figure.subplots(len(CLIENTS), len(CASES), sharey="row", height_ratios=[4, 5])
    for client, line in zip(CLIENTS, grid, strict=True):
        line[0].invert_yaxis()
        for (title, case), axes in zip(CASES.items(), line, strict=True):
            results = outcomes[SAME_HOST, client, case].results
            medians = [result.median for result in results.values()]
            colours = [_COLOURS.get(name, "#8c959f") for name in results]
            axes.bar_label(
                axes.barh(list(results), medians, color=colours), fmt="{:,.0f}", padding=3
            )
            axes.set_title(f"{title}, {client}", loc="left", fontsize=10, fontweight="bold")
            axes.set(xticks=[], xlim=(0, 1.22 * max(medians)))
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
