# SPDX-License-Identifier: GPL-2.0
"""rroce beside rxe and siw. A node can have only one of the first two, so they take turns."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from benchmark import speed
from testlib import incast, nvme, perf, perftest
from testlib.node import CommandError, Node, each

OURS, RIVAL, TCP = "rroce", "rxe", "TCP"
ALL = (OURS, RIVAL, "siw")
# Without extensions.
PLAIN = "plain rroce"
MIXED = (f"{OURS} to {RIVAL}", f"{RIVAL} to {OURS}")
KIB, MIB = 1 << 10, 1 << 20
SIZES = [64, KIB, 4 * KIB, 16 * KIB, 64 * KIB, MIB]
SECONDS = 5
ATOMIC_DEPTH = 16
ATOMIC_CELLS = ["sum:u64", "compare_swap:u64", "sum:u32", "sum:f64", "max:i64"]
BULK = "{}, 64 KiB, MTU {}, MiB/s"
LARGE = "{}, 1 MiB, MTU {}, MiB/s"
# What stands in front of the receiver, and in front of the sender.
PATHS = {
    "20 ms round trip": ["netem limit 10000 delay 10ms"] * 2,
    "50 Mbit/s with a 12 KiB queue": ["tbf rate 50mbit burst 12k limit 12k"],
}

# Figures by name.
type Figures = Iterator[tuple[str, float]]
# For each test, figure and stack, one value a round.
type Samples = dict[str, dict[str, dict[str, list[float]]]]


@contextmanager
def mtu(nodes: Sequence[Node], size: int) -> Iterator[None]:
    usual = nodes[0].read("/sys/class/net/eth0/mtu")
    each(nodes, lambda node: node.run(f"ip link set eth0 mtu {size}"))
    yield
    each(nodes, lambda node: node.run(f"ip link set eth0 mtu {usual}"))


def steady_rate(client: Node, server: Node, operation: str, size: int) -> perftest.Rate:
    return perftest.timed_rate(client, server, operation, size, SECONDS, speed.WARM_UP_SECONDS)


def bandwidth(client: Node, server: Node) -> Figures:
    for size in 4200, 1500:
        with mtu([client, server], size):
            for operation in "write", "read":
                rate = steady_rate(client, server, operation, 64 * KIB)
                yield BULK.format(operation, size), rate.mib


def large(client: Node, server: Node) -> Figures:
    for size in 1500, 9000:
        with mtu([client, server], size):
            for operation in "write", "read":
                yield LARGE.format(operation, size), steady_rate(client, server, operation, MIB).mib


def sends(client: Node, server: Node) -> Figures:
    yield BULK.format("send", 4200), steady_rate(client, server, "send", 64 * KIB).mib
    yield "send, 64 B, messages/s", steady_rate(client, server, "send", 64).messages


def tcp_mib(client: Node, server: Node) -> float:
    server.run(incast.IPERF_SERVER)
    times = f"-O {speed.WARM_UP_SECONDS} -t {SECONDS}"
    report = json.loads(client.run(f"iperf3 -J {times} -c {server.address()}").stdout)
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8 / MIB


def tcp(client: Node, server: Node, row: str = BULK, mtus: Sequence[int] = (4200, 1500)) -> Figures:
    """TCP has no reads, so its one rate stands beside both."""
    for size in mtus:
        with mtu([client, server], size):
            rate = tcp_mib(client, server)
        yield from ((row.format(operation, size), rate) for operation in ("write", "read"))


def write_mib(client: Node, server: Node) -> float:
    return steady_rate(client, server, "write", 64 * KIB).mib


def paths(client: Node, server: Node, mib: Callable[[Node, Node], float] = write_mib) -> Figures:
    for name, qdiscs in PATHS.items():
        shaped = dict(zip([server, client], qdiscs, strict=False))
        for node, qdisc in shaped.items():
            incast.shape_arrivals(node, qdisc, gro=True)
        yield f"write, 64 KiB, {name}, MiB/s", mib(client, server)
        each(list(shaped), incast.stop_shaping)


def latency(client: Node, server: Node) -> Figures:
    for operation in "send", "write", "read":
        times = perftest.latency(client, server, operation, 2, 2000)
        yield f"{operation}, median, µs", times.median
        yield f"{operation}, 99th percentile, µs", times.percentile_99


def atomics(client: Node, server: Node) -> Figures:
    """perftest spreads its atomics over a page, and rgni-perf over 16 words."""
    for verb in "FETCH_AND_ADD", "CMP_AND_SWAP":
        rate = perftest.rate(client, server, "atomic", 8, 8000, f"-A {verb} -t {ATOMIC_DEPTH}")
        yield f"ib_atomic_bw, {verb}", rate.messages
    perf.serve([client, server])
    options = f"--op atomic --seconds 2 --depth {ATOMIC_DEPTH}"
    choices = [*(f"--cell {cell}" for cell in ATOMIC_CELLS), ""]
    results = perf.batch(client, [perf.command(server, f"{options} {it}") for it in choices])
    perf.assert_clean(results)
    for name, result in zip([*ATOMIC_CELLS, "every cell in turn"], results, strict=True):
        yield f"rgni-perf, {name}", result["ops"] / result["seconds"]


def loss(client: Node, server: Node, percents: Sequence[int] = (0, 1)) -> Figures:
    """GRO is off, also without loss, so that single frames are lost."""
    for percent in percents:
        qdisc = f"netem limit 10000 loss {percent}%"
        each([client, server], partial(incast.shape_arrivals, qdisc=qdisc))
        yield f"write, 64 KiB, {percent}% loss each way, no GRO, MiB/s", write_mib(client, server)
        each([client, server], incast.stop_shaping)


def mixed(client: Node, server: Node) -> Figures:
    for operation in "write", "read":
        yield (
            f"{operation}, 64 KiB, MiB/s",
            perftest.rate(client, server, operation, 64 * KIB, 1000).mib,
        )
    yield "send, 64 B, messages/s", perftest.rate(client, server, "send", 64, 10_000).messages
    yield from loss(client, server, [1])


def storage(client: Node, server: Node, transport: str = "rdma") -> Figures:
    with nvme.connected(client, server, transport=transport) as disk:
        common = (
            f"--filename={disk} --direct=1 --ioengine=libaio --iodepth=16 --time_based --runtime=2"
        )
        jobs = "--name=r --rw=randread --bs=4k --name=w --stonewall --rw=write --bs=128k"
        read, write = json.loads(client.run(f"fio --output-format=json {common} {jobs}").stdout)[
            "jobs"
        ]
    yield "NVMe-oF, 4 KiB random read, I/Os/s", read["read"]["iops"]
    yield "NVMe-oF, 128 KiB write, MiB/s", write["write"]["bw_bytes"] / MIB


def lnet_rates(client: Node, server: Node) -> Figures:
    nets = ["gip", "o2ib", "tcp"] if client.provider == OURS else ["o2ib"]
    options = dict.fromkeys(nets, speed.credits(16))
    for row in speed.measure(
        [client, server], options, ["ping", "write-1m", "read-1m"], [8], 1, SECONDS
    ):
        for net, (rate,) in row.samples.items():
            yield f"{row.workload}, {speed.WORKLOADS[row.workload].unit}/{net}", rate


def sizes(client: Node, server: Node) -> Figures:
    for size in SIZES:
        count = min(5000, 48 * MIB // size)
        yield f"bandwidth/{size}", perftest.rate(client, server, "write", size, count, "-Q 1").mib
        yield (
            f"latency/{size}",
            perftest.latency(client, server, "send", size, max(20, count // 10)).median,
        )


def costs(client: Node, server: Node) -> Figures:
    """Both nodes' tracepoints while 128 MiB are written. The programs' start is in there too."""
    events = {
        "net:net_dev_xmit": "packets",
        "net:net_dev_queue": "passes through a qdisc",
        "irq:irq_handler_entry": "device interrupts",
        "sched:sched_wakeup": "wake-ups",
        "kmem:kmalloc": "allocations",
        "kmem:kmem_cache_alloc": "allocations",
    }
    wait = "sh -c ': >/tmp/counting; exec sleep 600'"
    count = f"perf stat -a -x, -e {','.join(events)} -o /tmp/costs -- {wait}"
    each(
        [client, server],
        lambda node: node.run(f"{count} &>/dev/null & until rm /tmp/counting; do sleep 0.2; done"),
    )
    perftest.rate(client, server, "write", 64 * KIB, 2048)
    totals: dict[str, float] = dict.fromkeys(events.values(), 0)
    for node in client, server:
        report = node.run("pkill -f '^sleep 600'; pidwait -x perf; cat /tmp/costs").stdout
        for number, event in re.findall(r"^(\d+),,([\w:]+),", report, re.MULTILINE):
            totals[events[event]] += int(number) / 128
    return iter(totals.items())


def scale(client: Node, server: Node) -> Figures:
    for pairs in 8, 100, 1000:
        before = int(server.run(perftest.KERNEL_KIB).stdout)
        sampler = server.background(f"while sleep 1; do {perftest.KERNEL_KIB}; done")
        rate = perftest.rate(client, server, "write", 64 * KIB, 5000 // pairs, f"-q {pairs} -t 4")
        most = max(map(int, sampler.kill().stdout.split()))
        yield f"write, 64 KiB, {pairs:,} queue pairs, MiB/s", rate.mib
        if pairs >= 100:
            yield f"kernel memory for each of {pairs:,}, KiB", (most - before) / pairs


def idle(client: Node, server: Node) -> Figures:
    yield "kernel memory of an idle RC QP, KiB", perftest.idle_kib(client, server)


type Test = Callable[[Node, Node], Figures]
# Each with the stacks that it is run on.
TESTS: Mapping[str, tuple[Test, Sequence[str]]] = {
    "bandwidth": (bandwidth, (*ALL, PLAIN)),
    "large": (large, (OURS, RIVAL)),
    "sends": (sends, ALL),
    "latency": (latency, ALL),
    "loss": (loss, ALL),
    "paths": (paths, (OURS, RIVAL)),
    "atomics": (atomics, (OURS, RIVAL)),
    "mixed": (mixed, (RIVAL, *MIXED)),
    "nvme": (storage, ALL),
    "sizes": (sizes, ALL),
    "costs": (costs, (OURS, RIVAL)),
    "idle": (idle, (OURS, RIVAL)),
    "scale": (scale, (OURS,)),
    "lnet": (lnet_rates, (OURS, RIVAL)),
}
ON_TCP: Mapping[str, Test] = {
    "bandwidth": tcp,
    "large": partial(tcp, row=LARGE, mtus=(1500, 9000)),
    "paths": partial(paths, mib=tcp_mib),
    "nvme": partial(storage, transport="tcp"),
}
ONCE = {"sizes", "costs", "idle"}


def install(nodes: Sequence[Node], stack: str, options: Mapping[str, object]) -> None:
    def start(node: Node) -> None:
        node.reset()
        node.provider = stack.split()[0 if node is nodes[0] and stack != PLAIN else -1]
        plain = {"extensions": 0} if stack == PLAIN else {}
        node.set_module_options("rdma_rroce", **{**options, **plain})
        node.add_verbs_device()

    each(nodes, start)


def measure(
    nodes: Sequence[Node],
    names: Sequence[str],
    stacks: Sequence[str],
    rounds: int,
    options: Mapping[str, object],
) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def record(name: str, stack: str, test: Test) -> None:
        for figure, value in test(*nodes):
            print(f"{stack}: {figure}: {value:g}", file=sys.stderr)
            samples[name][figure][stack].append(value)

    order = list(stacks)
    for number in range(rounds):
        # The host's speed drifts, so the samples of a comparison follow each other closely.
        for name, (test, its_stacks) in TESTS.items():
            if name not in names or (number and name in ONCE):
                continue
            for stack in filter(its_stacks.__contains__, order):
                install(nodes, stack, options)
                try:
                    record(name, stack, test)
                except CommandError as error:
                    # A peer's failure leaves a gap in the table. Ours ends the run.
                    if OURS in stack:
                        raise
                    print(f"{stack} failed in {name}: {error}", file=sys.stderr)
                    each(nodes, lambda node: node.control("reboot"))
            if name in ON_TCP:
                record(name, TCP, ON_TCP[name])
        order.append(order.pop(0))
    each(nodes, Node.reset)
    return samples
