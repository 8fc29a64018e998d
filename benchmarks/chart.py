"""Draws the figures that `benchmarks.reference --save` wrote. It needs matplotlib."""

import json
from pathlib import Path

import typer
from matplotlib import pyplot


def main(runs: list[Path], out: Path) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    figure, panels = pyplot.subplots(1, len(runs), figsize=(3.6 * len(runs), 2.8), layout="constrained", squeeze=False)
    for panel, run in zip(panels[0], (json.loads(path.read_text()) for path in runs), strict=True):
        servers = list(next(iter(run["variants"].values())))
        width = 0.8 / len(servers)
        for index, server in enumerate(servers):
            rates = [by_server[server]["rate"] for by_server in run["variants"].values()]
            places = [place - 0.4 + (index + 0.5) * width for place in range(len(rates))]
            panel.bar_label(panel.bar(places, rates, width, label=server), fmt="%.0f", fontsize=7)
        panel.set_xticks(range(len(run["variants"])), run["variants"])
        panel.set_title(f"{run['workload']}, concurrency {run['concurrency']}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("reply tokens a second")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
