# SPDX-License-Identifier: GPL-2.0
"""What each LND makes of an outage: the RPCs that fail, and the time until bulk moves again.

Every trial starts on freshly booted guests, since an LND may not survive one. The first guest
reads and writes, and alone keeps the score, so that no figure depends on the network.
"""

import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benchmark.speed import NO_DISCOVERY, Nets
from testlib import kgnilnd, lnet, lst, progress
from testlib.node import Node, each

BULK = [lst.brw("write", "128k"), lst.brw("read", "128k")]
CONCURRENCY = 8
# In seconds: of a short outage, and of the window for a rate.
BRIEF = 5
WINDOW = 3
RESETS = 5

# The times before a reset, and when bulk has moved after it. It starts no program on the way,
# since that takes a loaded guest longer than the reset.
TIMED_RESET = """set -e
    written() {
        IFS= read -rd '' text </proc/rgni/stats || [[ $text =~ bytes_written=([0-9]+) ]]
        bytes=${BASH_REMATCH[1]}
    }
    exec {pause}<> <(:)
    start=$EPOCHREALTIME
    echo 1 >/proc/sys/kgnilnd/stack_reset
    written; before=$bytes
    until written; ((bytes > before)); do read -rt 0.02 -u $pause || :; done
    echo $start $EPOCHREALTIME"""

# LNDs that go through an event together share no verbs device: on rxe, one's failed transmit
# can ruin the device for the other.
INTERFACE = {"gip": "eth0", "o2ib": "eth1", "tcp": "eth0"}
INTERFACES = ["eth0", "eth1"]


@dataclass(frozen=True)
class Limits:
    """In seconds: a long outage, and the wait for traffic after any."""

    outage: int
    patience: int


@dataclass(frozen=True)
class Outcome:
    errors: int
    # None if traffic did not return.
    figure: float | None


@dataclass(frozen=True)
class Row:
    event: str
    # What the figure is, with {} in its place.
    wording: str
    outcomes: dict[str, Outcome] = field(default_factory=dict)


class Trial:
    """Verified bulk from the first node to the others."""

    def __init__(self, nodes: Sequence[Node], nets: Nets, limits: Limits) -> None:
        self.nodes, self.nets, self.limits = nodes, nets, limits
        self.client, self.server = nodes[:2]
        self.peers = {net: lnet.nid(self.server, net, INTERFACE[net]) for net in nets}
        self._session = lst.Session(self.client)
        each(nodes, self.boot)

    def boot(self, node: Node) -> None:
        node.control("reboot")
        node.modprobe("lnet", **NO_DISCOVERY)
        for net, options in self.nets.items():
            node.modprobe(lnet.lnd(net), **options)
        for interface in INTERFACES:
            node.netem(interface=interface)
            if set(self.nets) != {"tcp"}:
                node.add_verbs_device(interface)
        node.run("lnetctl lnet configure && modprobe lnet_selftest")

    def add_nets(self, node: Node) -> None:
        for net in self.nets:
            lnet.add_net(node, net, INTERFACE[net])

    def start(self, rpc_timeout: int) -> None:
        """An RPC that takes longer than the time-out fails."""
        each(self.nodes, self.add_nets)
        self.client.write("/sys/module/lnet_selftest/parameters/rpc_timeout", rpc_timeout)
        self.client.run("lctl set_param debug=error+warning debug_mb=64")
        self._session.lst("new_session --timeout 3600 recovery")
        for net in self.nets:
            self._session.lst(f"add_group {net} {lnet.nid(self.client, net, INTERFACE[net])}")
            self.load(net, self.peers[net])
        self.recorder = progress.Recorder(self.client)

    def load(self, net: str, peer: str) -> None:
        """Starts a batch, and makes a spare: lst ends each loop at its first failed RPC."""
        commands = [f"add_group {peer} {peer}"]
        for batch in peer, f"spare-{peer}":
            add = f"add_test --batch {batch} --concurrency {CONCURRENCY} --from {net} --to {peer}"
            commands += [f"add_batch {batch}", *(f"{add} {test}" for test in BULK)]
        self._session.lst(*commands, f"run {peer}")
        progress.wait_for_puts(self.client, [peer], 4 * CONCURRENCY)

    def rate(self, peer: str, after: float = 0) -> float:
        start = self.recorder.now() + after
        time.sleep(after + WINDOW)
        return progress.rate(self.recorder.samples(), peer, start, start + WINDOW)

    def recovered(self, restored: float) -> dict[str, Outcome]:
        """Waits for traffic, which was made possible again at that time."""
        while True:
            time.sleep(1)
            samples = self.recorder.samples()
            delays = {
                net: next(
                    (at - restored for at in progress.advances(samples, peer) if at > restored),
                    None,
                )
                for net, peer in self.peers.items()
            }
            if None not in delays.values() or self.recorder.now() > restored + self.limits.patience:
                return self.finish(delays, restored)
            for net, peer in self.peers.items():
                if delays[net] is None:
                    self.client.run(f"LST_SESSION=1 lst run spare-{peer} &>/dev/null &")

    def stalls(self, start: float) -> dict[str, Outcome]:
        end, samples = self.recorder.now(), self.recorder.samples()
        longest = {
            net: progress.longest_stall(samples, peer, start, end)
            for net, peer in self.peers.items()
        }
        return self.finish(dict(longest), end)

    def finish(self, figures: dict[str, float | None], restored: float) -> dict[str, Outcome]:
        """Gives the RPCs to the server time to end or expire, and counts those that failed."""
        left = max(1, restored + self.limits.patience + 2 - self.recorder.now())
        stops = "".join(
            f"LST_SESSION=1 timeout -s KILL {left:.0f} lst stop {peer} & "
            for peer in self.peers.values()
        )
        self.client.run(f"{stops} wait")
        # lst sums its errors over all nets, but names the peer of each in Lustre's debug log.
        log = self.client.run("lctl debug_kernel | grep -E 'RPC|corrupted'", check=False).stdout
        return {net: Outcome(failures(log, self.peers[net]), figures[net]) for net in self.nets}


def failures(log: str, peer: str) -> int:
    def count(pattern: str) -> int:
        return len(re.findall(pattern.format(rf"\d+-{re.escape(peer)}"), log))

    # An expired RPC fails as well, but only once the LND has let go of its messages.
    expired = max(count("Client RPC expired: .* peer {},"), count("RPC to {} failed with -110"))
    return expired + count("RPC to {0} failed with (?!-110)|{0} finished with|{0} is corrupted")


def quiesce(trial: Trial) -> dict[str, Outcome]:
    trial.start(BRIEF + trial.limits.patience)
    kgnilnd.control(trial.client, "thread_pause", 1)
    time.sleep(BRIEF)
    return trial.recovered(trial.recorder.now("echo 0 >/proc/sys/kgnilnd/thread_pause"))


def reset(trial: Trial) -> dict[str, Outcome]:
    trial.start(trial.limits.patience)
    longest = 0.0
    for _ in range(RESETS):
        start, end = trial.client.run("chrt --fifo 1 bash", stdin=TIMED_RESET).stdout.split()
        longest = max(longest, float(end) - float(start))
        progress.wait_for_puts(trial.client, list(trial.peers.values()), 2 * CONCURRENCY)
    return trial.finish(dict.fromkeys(trial.peers, longest), trial.recorder.now())


def on_both_links(command: str) -> str:
    return " && ".join(command.format(interface) for interface in INTERFACES)


def link_down(trial: Trial) -> dict[str, Outcome]:
    trial.start(trial.limits.outage + trial.limits.patience)
    trial.client.run(on_both_links("ip link set {} down"))
    time.sleep(trial.limits.outage)
    return trial.recovered(trial.recorder.now(on_both_links("ip link set {} up")))


def losing(percent: int) -> str:
    return on_both_links(f"tc qdisc change dev {{}} root netem limit 10000 loss {percent}%")


def total_loss(trial: Trial) -> dict[str, Outcome]:
    trial.start(trial.limits.outage + trial.limits.patience)
    each(trial.nodes, lambda node: node.run(losing(100)))
    time.sleep(trial.limits.outage)
    # The server's turn comes first, since nothing completes until the client can send.
    trial.server.run(losing(0))
    return trial.recovered(trial.recorder.now(losing(0)))


def some_loss(trial: Trial) -> dict[str, Outcome]:
    seconds = trial.limits.outage // 2
    trial.start(seconds + trial.limits.patience)
    each(trial.nodes, lambda node: node.run(losing(5)))
    start = trial.recorder.now()
    time.sleep(seconds)
    each(trial.nodes, lambda node: node.run(losing(0)))
    return trial.stalls(start)


def device(trial: Trial) -> dict[str, Outcome]:
    (interface,) = (INTERFACE[net] for net in trial.nets)
    name = trial.client.add_verbs_device(interface)
    trial.start(BRIEF + trial.limits.patience)
    # In the background, since an LND can hold up the removal for ever.
    trial.client.run(
        f"(rdma link delete {name} && sleep 1 && cut -d' ' -f1 /proc/uptime >/tmp/added &&"
        f" rdma link add {name} type {trial.client.provider} netdev {interface}) &"
    )
    time.sleep(BRIEF)
    if added := trial.client.run("cat /tmp/added", check=False).stdout:
        return trial.recovered(float(added))
    return trial.finish(dict.fromkeys(trial.nets), trial.recorder.now())


def peer_reboot(trial: Trial) -> dict[str, Outcome]:
    # The peer forgets lst's session, so only a ping can show that it is accepted.
    trial.start(BRIEF)
    trial.boot(trial.server)
    trial.add_nets(trial.server)
    restored = trial.recorder.now()
    pings = {
        net: trial.client.background(
            f"timeout -s KILL {trial.limits.patience} sh -c"
            f" 'until lnetctl ping --timeout 1 {peer}; do sleep 0.1; done' >&2"
            " && cut -d' ' -f1 /proc/uptime"
        )
        for net, peer in trial.peers.items()
    }
    answered = {net: ping.wait(check=False).stdout for net, ping in pings.items()}
    delays = {net: float(at) - restored if at else None for net, at in answered.items()}
    return trial.finish(delays, restored)


def rail(trial: Trial) -> dict[str, Outcome]:
    ((net, kept),) = trial.peers.items()
    (interface,) = set(INTERFACES) - {INTERFACE[net]}
    lost = lnet.nid(trial.server, f"{net}1", interface)
    each(trial.nodes, lambda node: node.run("lnetctl set discovery 1"))
    trial.start(BRIEF + WINDOW + trial.limits.patience)
    alone = trial.rate(kept)
    each(trial.nodes, lambda node: lnet.add_net(node, f"{net}1", interface))
    trial.client.run(f"lnetctl discover --force {kept}")
    progress.wait_for_puts(trial.client, [kept, lost], 8 * CONCURRENCY)
    trial.client.set_link(interface, up=False)
    share = trial.rate(kept, after=BRIEF) / alone
    restored = trial.recorder.now(f"ip link set {interface} up")
    return trial.finish({net: 100 * share}, restored)


def dead_peer(trial: Trial) -> dict[str, Outcome]:
    ((net, live),) = trial.peers.items()
    victim = trial.nodes[2]
    trial.start(trial.limits.patience)
    alone = trial.rate(live)
    trial.load(net, lnet.nid(victim, net, INTERFACE[net]))
    victim.control("kill")
    share = trial.rate(live, after=1) / alone
    return trial.finish({net: 100 * share}, trial.recorder.now())


@dataclass(frozen=True)
class Event:
    title: str
    run: Callable[[Trial], dict[str, Outcome]]
    wording: str = "back in {:.1f} s"
    nets: Sequence[str] = tuple(INTERFACE)
    # Rates are taken with one LND at a time.
    together: bool = True
    nodes: int = 2


STALL = "longest stall {:.1f} s"
EVENTS = {
    "quiesce": Event(f"quiesce for {BRIEF} s", quiesce, nets=["gip"]),
    "reset": Event(f"{RESETS} stack resets", reset, "back in {:.1f} s at most", nets=["gip"]),
    "link-down": Event("link down for {outage} s", link_down),
    "total-loss": Event("100% loss for {outage} s", total_loss),
    "some-loss": Event("5% loss each way", some_loss, STALL),
    "device": Event("device deleted and added", device, nets=["gip", "o2ib"], together=False),
    "peer-reboot": Event("peer reboots", peer_reboot, "answers a ping in {:.1f} s"),
    "rail": Event(
        f"{BRIEF} s after losing one of two rails", rail, "{:.0f}% of one rail", together=False
    ),
    "dead-peer": Event(
        "a live peer beside a dead one", dead_peer, "{:.0f}% of its rate", together=False, nodes=3
    ),
}


def chosen(tests: Sequence[str]) -> list[Event]:
    return [event for name, event in EVENTS.items() if {name, "recovery"} & set(tests)]


def measure(
    nodes: Sequence[Node], nets: Nets, events: Sequence[Event], limits: Limits
) -> list[Row]:
    """Runs those of the events that need this many nodes."""
    rows = []
    for event in events:
        tried = [net for net in nets if net in event.nets]
        if event.nodes != len(nodes) or not tried:
            continue
        row = Row(event.title.format(outage=limits.outage), event.wording)
        for group in [tried] if event.together else [[net] for net in tried]:
            outcomes = event.run(Trial(nodes, {net: nets[net] for net in group}, limits))
            for net, outcome in outcomes.items():
                print(f"{row.event}: {net} {describe(row, outcome)}", file=sys.stderr)
            row.outcomes.update(outcomes)
        rows.append(row)
    return rows


def describe(row: Row, outcome: Outcome | None) -> str:
    if not outcome:
        return "does not apply"
    figure = "not back" if outcome.figure is None else row.wording.format(outcome.figure)
    return f"{outcome.errors} failed, {figure}"
