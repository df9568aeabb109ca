# SPDX-License-Identifier: GPL-2.0
"""The benchmark's tables, in Markdown, and its plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmark import recovery
from benchmark.speed import WORKLOADS, Row
from testlib.lnet import lnd

OURS = "gip"
RIVAL = "o2ib"
COLOURS = {"gip": "#0072b2", "o2ib": "#e69f00", "tcp": "#999999"}
CAVEAT = "Figures are from QEMU guests and software RDMA, not from RDMA hardware."
RECOVERY = (
    "One run of each event: the RPCs that failed, and what became of the traffic. Times are upper\n"
    'bounds, from a few samples a second. "Not back" means not within {patience} s.'
)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    if len(values) == 1:
        return figure(values[0])
    return f"{figure(median(values))} ({figure(min(values))} to {figure(max(values))})"


def markdown(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in ruled)


def comparison(heading: str, rows: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    """A table of medians and ranges. Ratios are between samples of the same round."""
    nets = list(next(iter(rows.values())))
    compared = OURS in nets and RIVAL in nets
    lines = [[heading, *map(lnd, nets)] + [f"{lnd(OURS)} / {lnd(RIVAL)}"] * compared]
    for name, samples in rows.items():
        lines.append([name, *(spread(samples[net]) for net in nets)])
        if compared:
            pairs = zip(samples[OURS], samples[RIVAL], strict=True)
            lines[-1].append(spread([ours / rival for ours, rival in pairs]))
    return markdown(lines)


def speed_table(rows: Sequence[Row]) -> str:
    named = {
        f"{row.workload}, {row.concurrency}, {WORKLOADS[row.workload].unit}": row.samples
        for row in rows
    }
    return comparison("lst test, concurrency, unit", named)


def recovery_table(rows: Sequence[recovery.Row], nets: Sequence[str]) -> str:
    lines = [
        [row.event, *(recovery.describe(row, row.outcomes.get(net)) for net in nets)]
        for row in rows
    ]
    return markdown([["event", *map(lnd, nets)], *lines])


def plot(rows: Sequence[Row], path: Path) -> None:
    """One panel a workload: bars for the medians, whiskers for the ranges."""
    names = list(dict.fromkeys(row.workload for row in rows))
    sheet = Figure(figsize=(max(7, 3 * len(names)), 3.8), layout="constrained")
    for axes, name in zip(sheet.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        panel = [row for row in rows if row.workload == name]
        nets = list(panel[0].samples)
        width = 0.8 / len(nets)
        for slot, net in enumerate(nets):
            series = [row.samples[net] for row in panel]
            axes.bar(
                [index - 0.4 + width * (slot + 0.5) for index in range(len(panel))],
                [median(values) for values in series],
                width,
                yerr=[
                    [median(values) - min(values) for values in series],
                    [max(values) - median(values) for values in series],
                ],
                color=COLOURS[net],
                label=lnd(net),
            )
        axes.set_xticks(range(len(panel)), [str(row.concurrency) for row in panel])
        axes.set(title=name, xlabel="concurrency", ylabel=WORKLOADS[name].unit)
        axes.spines[["top", "right"]].set_visible(False)
    sheet.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    sheet.supxlabel(CAVEAT, fontsize="small")
    sheet.savefig(path, dpi=110)
