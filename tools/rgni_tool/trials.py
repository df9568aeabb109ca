# SPDX-License-Identifier: GPL-2.0
"""The steps of the self-test. Each returns what it measured, or raises a Problem."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from functools import partial

from rgni_tool.check import check_session, explain_silence, is_roce
from rgni_tool.controls import control_peer
from rgni_tool.health import node_problems, peers_of, read_peers
from rgni_tool.inquiry import RETRY_SECONDS, Silence, ask
from rgni_tool.interruption import uninterrupted
from rgni_tool.node import Problem, Record, control, full_name, parameter, read, read_status
from rgni_tool.perf import PerfInterface, Run, perf_device, perf_interfaces

MIB = 1 << 20
PINGS = 50
# Datagrams may be lost, and rgni repeats them.
PINGS_TO_SPARE = 5
PAUSE_MS = 1000
DEPTH = 4
LOAD = f"--op put --size 256k --depth {DEPTH} --seconds 86400"
REVERSE_RDMA = "/sys/module/rgni_perf/parameters/reverse_rdma"
# A session hides these from its messages, but a sound device and path have none.
HIDDEN = ("device_errors", "links_lost", "checksum_errors", "protocol_errors")


class Impasse(Problem):
    """The later steps would only fail for the same cause."""


class Skipped(Exception):
    """A step cannot be taken without harm to others."""


def rates(totals: Record) -> str:
    seconds = totals["seconds"] or float("inf")
    return (
        f"{totals['ops']} x {totals['size']} B, depth {totals['depth']}: "
        f"{totals['ops'] / seconds:.0f} ops/s, {totals['bytes'] / MIB / seconds:.2f} MiB/s"
    )


class Trials:
    def __init__(self, ours: PerfInterface, theirs: str, seconds: float, timeout: float) -> None:
        self.ours, self.theirs, self.seconds, self.timeout = ours, theirs, seconds, timeout
        self.remedy = f"run `rgni selftest --serve {theirs}` there"
        self._links_excused = 0

    def steps(self) -> dict[str, Callable[[], str]]:
        largest = parameter("rgni_perf", "max_immediate") or 0
        small, measure = f"--op smsg --size {min(64, largest)}", self.measure
        return {
            "interface": self.interface,
            "datagrams": self.datagrams,
            "session": self.session,
            "latency": partial(self.latency, f"{small} --depth 1 --confirm"),
            "small": partial(measure, f"{small} --depth 32"),
            "immediate": partial(measure, f"--op smsg --size {largest}"),
            "put": partial(measure, f"--op put --depth {DEPTH}"),
            "get": partial(measure, f"--op get --depth {DEPTH}"),
            "unaligned": partial(
                measure, "--op put --size 100001 --offset 1 --peer-offset 7 --gaps"
            ),
            "rdma-read": self.rdma_read,
            "atomics": partial(measure, "--op atomic"),
            "reset": self.reset,
            "quiesce": self.quiesce,
        }

    def counters(self) -> Record:
        status = self.ours.status()
        for kind, fields in read("stats"):
            if kind == "counters" and full_name(fields) == full_name(status):
                del fields["interface"], fields["local"]
                return {**fields, "device_errors": status["device_errors"]}
        raise Problem(f"something else has closed {self.ours.name}")

    def peer(self) -> Record:
        known = peers_of(self.ours.status(), read_peers())
        return next((it for it in known if it["address"] == self.theirs), {})

    def cause(self) -> str:
        """What rgni knows of a failure, to end a sentence with."""
        here, peer = next(node_problems(read_status()[0], [self.ours.status()]), None), self.peer()
        if here:
            return f"; the fault is here: {here}"
        if peer.get("problem"):
            return f"; peer {self.theirs}: {peer['problem']}"
        # One that an earlier step met, or that our own reset made, is not the cause.
        if peer.get("last_error") and self.counters()["links_lost"] > self._links_excused:
            return f"; last error: {peer['last_error']}"
        return ""

    def control(self, verb: str, rest: str = "") -> None:
        """Names our interface in full, so that no other on its port or address is touched."""
        errors = {
            errno.EBUSY: "something else has quiesced the whole node",
            errno.ENODEV: "the verbs device is gone",
            errno.EIO: "the verbs objects could not be rebuilt",
        }
        control(f"{verb}-interface {full_name(self.ours.status())} {rest}", errors)

    def interface(self) -> str:
        status = self.ours.status()
        if trouble := next(node_problems(read_status()[0], [status]), None):
            raise Impasse(trouble)
        return f"{full_name(status)} is up on port {status['port']} of {status['device']}"

    def datagrams(self) -> str:
        ping = partial(ask, "ping", self.ours.local, self.theirs)
        try:
            ping(self.timeout)  # The first one waits for the path to be resolved.
        except Silence:
            roce = is_roce(self.ours.status())
            why = explain_silence(self.ours.local, self.theirs, roce, self.timeout, self.remedy)
            raise Impasse(f"no answer from {self.theirs}: {why}") from None
        except Problem as problem:
            raise Impasse(problem) from None
        times: list[int] = []
        for sent in range(1, PINGS + 1):
            with contextlib.suppress(Silence):
                times.append(ping(RETRY_SECONDS)["round_trip_us"])
            if (lost := sent - len(times)) > PINGS_TO_SPARE:
                raise Problem(f"{lost} of {sent} got no answer in {RETRY_SECONDS} s")
        median = sorted(times)[len(times) // 2]
        return f"{len(times)} of {PINGS} answered, median round trip {median} us"

    def session(self) -> str:
        answer = ask("ping", self.ours.local, self.theirs, self.timeout)
        works, words = check_session(self.ours.status(), answer, self.timeout, self.remedy)
        if not works:
            raise Impasse(words)
        return f"the peer has {words}"

    def follow(self, run: Run, until: Callable[[Record], bool]) -> Record:
        """The first totals that are final or as wanted. Errors and stalls are raised."""
        delivered, since = -1, 0.0
        while True:
            totals = run.totals()
            kind = Problem if totals["submitted"] else Impasse
            if totals["done"] and (totals["errors"] or not totals["verified"]):
                raise kind("; ".join(totals["problems"]) + self.cause())
            if totals["done"] or until(totals):
                return totals
            if totals["ops"] != delivered:
                delivered, since = totals["ops"], time.monotonic()
            elif time.monotonic() - since > self.timeout:
                stall = f"nothing arrived for {self.timeout:g} s, after {delivered} messages"
                raise kind("; ".join([stall, *totals["problems"]]) + self.cause())

    @contextlib.contextmanager
    def traffic(self, options: str) -> Iterator[Run]:
        before = self.counters()
        self._links_excused = before["links_lost"]
        try:
            with perf_device() as device:
                yield Run(device, self.ours.label, self.theirs, options.split())
        except Problem:
            # What is stuck would fail the next step too.
            with contextlib.suppress(Problem):
                control_peer("disconnect", self.ours.status(), self.theirs)
            raise
        after = self.counters()
        before["links_lost"] = self._links_excused
        grown = (key for key in HIDDEN if after[key] > before[key])
        if hidden := " ".join(f"{key}={after[key] - before[key]}" for key in grown):
            raise Problem(f"all data arrived, but with {hidden}{self.cause()}")

    def complete(self, options: str) -> Record:
        # A very short time may be over before the first message.
        for length in f"--seconds {self.seconds}", "--count 16":
            with self.traffic(f"{options} {length}") as run:
                totals = self.follow(run, lambda _: False)
            if totals["ops"]:
                break
        return totals

    def measure(self, options: str) -> str:
        return rates(self.complete(options))

    def latency(self, options: str) -> str:
        totals = self.complete(options)
        mean = totals["seconds"] / totals["ops"] * 1e6
        return f"{totals['ops']} x {totals['size']} B, depth 1: mean round trip {mean:.1f} us"

    def rdma_read(self) -> str:
        """By default both a PUT and a GET are RDMA writes."""
        if len(perf_interfaces()) > 1:
            raise Skipped("it would change reverse_rdma under rgni-perf's other interfaces")

        def store(value: int | None) -> None:
            with uninterrupted(), open(REVERSE_RDMA, "w") as file:
                print(value, file=file)

        setting, before = parameter("rgni_perf", "reverse_rdma"), self.counters()["bytes_read"]
        try:
            store(1)
            totals = self.complete(f"--op get --depth {DEPTH}")
        finally:
            store(setting)
        if (read_now := self.counters()["bytes_read"] - before) < totals["bytes"]:
            raise Problem(f"only {read_now} of {totals['bytes']} bytes came by RDMA read")
        return rates(totals)

    def await_flow(self, run: Run) -> None:
        """Until more has arrived than can have been in flight."""

        def moved() -> int:
            counters = self.counters()
            return int(counters["puts"] + counters["reverse_puts"])

        goal = moved() + 2 * DEPTH
        if self.follow(run, lambda totals: totals["ops"] and moved() > goal)["done"]:
            raise Problem("something else has ended the traffic")

    def finish(self, run: Run) -> str:
        self.await_flow(run)
        run.halt()
        totals = self.follow(run, lambda _: False)
        return (
            f"{totals['ops']} x {totals['size']} B arrived once and intact; "
            f"longest stall {totals['longest_stall']:.3f} s"
        )

    def reset(self) -> str:
        with self.traffic(LOAD) as run:
            self.await_flow(run)
            before = self.counters()["sessions_resumed"]
            run.totals(0)  # Fills the queue, so that the reset meets transfers under way.
            self._links_excused += 1
            self.control("reset")
            self.await_flow(run)
            # A reset promises that traffic returns, not that the first new queue pair lasts.
            self._links_excused = self.counters()["links_lost"]
            words = self.finish(run)
            if self.counters()["sessions_resumed"] == before:
                raise Problem("the session did not move to a new queue pair")
        return words

    def quiesce(self) -> str:
        limit = read_status()[0]["quiesce_limit"]
        with self.traffic(LOAD) as run:
            self.await_flow(run)
            try:
                # Short, so that it ends by itself if we are killed.
                self.control("quiesce", str(min(limit, 15)))
                if (state := self.ours.status()["state"]) != "quiesced":
                    raise Problem(f"the interface is {state}, not quiesced{self.cause()}")
                before = self.counters()
                run.totals(min(PAUSE_MS, limit * 250))
                after = self.counters()
            finally:
                self.control("resume")
            if any(after[key] != before[key] for key in ("puts", "reverse_puts", "bytes_written")):
                raise Problem("data moved while the interface was quiesced")
            return self.finish(run)
