# SPDX-License-Identifier: GPL-2.0
"""The provider's tables, in Markdown, and its plot."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmark.provider import ALL, MIXED, OURS, PLAIN, RIVAL, SIZES, TCP, Samples
from benchmark.report import CAVEAT, markdown, spread

COLOURS = {OURS: "#0072b2", RIVAL: "#e69f00", "siw": "#009e73"}

type Rows = Mapping[str, Mapping[str, Sequence[float]]]


def table(
    heading: str, rows: Rows, columns: Sequence[str], ratios: Sequence[tuple[str, str]]
) -> str:
    """Medians and ranges, and ratios of the medians."""
    columns = [name for name in columns if any(name in row for row in rows.values())]
    ratios = [pair for pair in ratios if set(pair) <= set(columns)]
    lines = [[heading, *columns, *map(" / ".join, ratios)]]
    for name, row in rows.items():
        lines.append([name, *(spread(row[column]) if column in row else "" for column in columns)])
        for ours, other in ratios:
            both = ours in row and other in row
            lines[-1].append(f"{median(row[ours]) / median(row[other]):.2f}" if both else "")
    return markdown(lines)


def lnet_table(rows: Rows) -> str:
    names = {("gip", OURS): "kgnilnd on rroce", ("o2ib", OURS): "ko2iblnd on rroce"}
    names |= {("o2ib", RIVAL): "ko2iblnd on rxe", ("tcp", OURS): "ksocklnd"}
    regrouped: dict[str, dict[str, Sequence[float]]] = {}
    for figure, row in rows.items():
        workload, net = figure.rsplit("/", 1)
        for stack, values in row.items():
            regrouped.setdefault(workload, {})[names[net, stack]] = values
    ours, _, rival, sockets = names.values()
    return table(
        "lst, 8 in flight", regrouped, list(names.values()), [(ours, rival), (ours, sockets)]
    )


def tables(samples: Samples) -> Iterator[str]:
    tests = "large", "bandwidth", "sends", "loss", "paths", "latency", "nvme", "idle"
    if rows := {name: row for test in tests for name, row in samples.get(test, {}).items()}:
        ratios = [*((OURS, it) for it in (TCP, RIVAL, "siw")), (PLAIN, RIVAL)]
        yield table("work", rows, [*ALL, TCP, PLAIN], ratios)
    if "atomics" in samples:
        yield table("atomics a second, 16 in flight", samples["atomics"], ALL, [(OURS, RIVAL)])
    if "lnet" in samples:
        yield lnet_table(samples["lnet"])
    if "mixed" in samples:
        yield table(
            "mixed pairs", samples["mixed"], [RIVAL, *MIXED], [(pair, RIVAL) for pair in MIXED]
        )
    if "costs" in samples:
        yield table("for each MiB written, on both nodes", samples["costs"], ALL, [(OURS, RIVAL)])
    if "scale" in samples:
        yield table("many queue pairs", samples["scale"], ALL, [])


def plot(rows: Rows, path: Path) -> None:
    sheet = Figure(figsize=(9, 3.8), layout="constrained")
    panels = [("bandwidth", "ib_write_bw", "MiB/s"), ("latency", "ib_send_lat, median", "µs")]
    labels = [f"{size >> 10} KiB" if size >> 10 else f"{size} B" for size in SIZES]
    for axes, (kind, title, unit) in zip(sheet.subplots(1, 2), panels, strict=True):
        for stack, colour in COLOURS.items():
            points = [
                (size, median(row[stack]))
                for size in SIZES
                if stack in (row := rows[f"{kind}/{size}"])
            ]
            axes.plot(*zip(*points, strict=True), marker="o", color=colour, label=stack)
        axes.set(title=title, xlabel="message size", ylabel=unit, xscale="log")
        if kind == "latency":
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.set_xticks(SIZES, labels, fontsize="small")
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.spines[["top", "right"]].set_visible(False)
    sheet.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    sheet.supxlabel(CAVEAT, fontsize="small")
    sheet.savefig(path, dpi=100)
