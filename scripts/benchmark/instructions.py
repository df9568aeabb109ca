# SPDX-License-Identifier: GPL-2.0
"""The kernels' instructions for one message and for one MiB, with one in flight."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from benchmark import provider, speed
from benchmark.report import figure, markdown
from testlib import incast, lnet, lst, perftest
from testlib.instructions import Meter, Profile, per_call
from testlib.node import Node, each

RUNS = 2
MESSAGES, MIBS = 2000, 160
LNDS = {"kgnilnd", "rgni", "ko2iblnd", "ksocklnd"}
PROVIDERS = {"rdma_rroce", "rdma_rxe", "siw"}
LNET = {"lnet", "lnet_selftest", "libcfs"}
# What runs once for each work request. siw's library rings no doorbell while siw is at work.
MARKERS = {"rroce": "ib_uverbs_post_send", "rxe": "ib_uverbs_post_send", "siw": "siw_sqe_complete"}
GROUPS = {"LND": LNDS, "LNet": LNET, "provider": PROVIDERS}


@dataclass(frozen=True)
class Row:
    work: str
    stack: str
    runs: list[Profile] = field(default_factory=list)

    def totals(self, modules: set[str] | None = None) -> list[float]:
        return [
            sum(count for (module, _), count in run.items() if not modules or module in modules)
            for run in self.runs
        ]


def _before(end: float) -> bool:
    return time.monotonic() < end


def measure_lnds(nodes: Sequence[Node], nets: speed.Nets) -> Iterator[Row]:
    for net, options in nets.items():
        lnet.up(nodes, net, options=options, lnet_options=speed.NO_DISCOVERY)
    each(nodes, lambda node: node.modprobe("lnet_selftest"))
    meters = each(nodes, Meter)
    for work, rpcs in ("ping", MESSAGES), ("write-1m", MIBS), ("read-1m", MIBS):
        for net in nets:
            row = Row(f"lst {work}", lnet.lnd(net))
            with lst.session(nodes, *(lnet.nid(node, net) for node in nodes)) as session:
                for _ in range(RUNS):
                    session.start(speed.WORKLOADS[work].test, concurrency=1)
                    end = time.monotonic() + 600
                    row.runs.append(per_call(meters, "srpc_post_rpc", rpcs, partial(_before, end)))
                    session.stop()
            yield row
    each(nodes, Node.reset)


def _while(
    meters: Sequence[Meter], function: str, calls: int, work: Callable[[int], object]
) -> Profile:
    with ThreadPoolExecutor() as pool:
        traffic = pool.submit(work, 2 * calls)
        try:
            return per_call(meters, function, calls, lambda: not traffic.done())
        finally:
            traffic.result()


def measure_providers(
    nodes: Sequence[Node], stacks: Sequence[str], options: Mapping[str, object]
) -> Iterator[Row]:
    client, server = nodes
    write = "write, 1 MiB"

    def iperf(mib: int) -> None:
        server.run(incast.IPERF_SERVER)
        client.run(f"iperf3 -l 1M -n {mib}M -c {server.address()}")

    works: dict[str, tuple[int, Callable[[int], object]]] = {
        "send, 64 B, there and back": (
            MESSAGES,
            lambda count: perftest.latency(client, server, "send", 64, count),
        ),
        write: (
            MIBS,
            lambda count: perftest.rate(client, server, "write", provider.MIB, count, "-t 1"),
        ),
    }
    for stack in filter(provider.ALL.__contains__, stacks):
        provider.install(nodes, stack, options)
        meters = each(nodes, Meter)
        for work, (calls, traffic) in works.items():
            runs = [_while(meters, MARKERS[stack], calls, traffic) for _ in range(RUNS)]
            yield Row(work, stack, runs)
    each(nodes, Node.reset)
    meters = each(nodes, Meter)
    yield Row(
        write, provider.TCP, [_while(meters, "tcp_sendmsg", MIBS, iperf) for _ in range(RUNS)]
    )


def collect(rows: Iterator[Row]) -> list[Row]:
    """In the order of their works."""
    by_work = defaultdict(list)
    for row in rows:
        print(f"{row.work}, {row.stack}: {row.totals()}", file=sys.stderr)
        by_work[row.work].append(row)
    return [row for group in by_work.values() for row in group]


def table(rows: Sequence[Row]) -> str:
    lines = [["thousand instructions", "stack", *GROUPS, "the rest", "all", "runs differ by"]]
    for row in rows:
        totals = row.totals()
        parts = [fmean(row.totals(modules)) for modules in GROUPS.values()]
        counts = *parts, fmean(totals) - sum(parts), fmean(totals)
        cells = [figure(count / 1000) if count >= 100 else "" for count in counts]
        lines.append([row.work, row.stack, *cells, f"{max(totals) / min(totals) - 1:.1%}"])
    return markdown(lines)


def listing(rows: Sequence[Row]) -> str:
    """The first run of each row, by module and then by symbol."""
    lines = []
    for row in rows:
        modules: dict[str, float] = defaultdict(float)
        for (module, _), count in row.runs[0].items():
            modules[module] += count
        lines += ["", f"{row.work}, {row.stack}", ""]
        lines += [f"{count:12,.0f}  {module}" for module, count in modules.items() if count >= 1]
        lines.append("")
        for (module, symbol), count in row.runs[0].items():
            lines += [f"{count:12,.0f}  {module:14}{symbol}"] * (count >= 1)
    return subprocess.check_output(["llvm-cxxfilt"], input="\n".join(lines) + "\n", text=True)
