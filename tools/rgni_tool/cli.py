# SPDX-License-Identifier: GPL-2.0
"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence

from rgni_tool.check import check
from rgni_tool.controls import disconnect, forget, quiesce, reset, resume
from rgni_tool.inquiry import info, ping
from rgni_tool.names import integer
from rgni_tool.node import Problem, read_status
from rgni_tool.show import devices, peers, stats, status

VERSION = "0.1.0"
ABOUT = "Shows and controls rgni, the RDMA transport under kgnilnd and rgni-perf."


def seconds(text: str) -> float:
    value = integer(text) if "x" in text.lower() else float(text)
    if not 0 < value <= 3600:
        raise argparse.ArgumentTypeError(f"{text} is not a time above 0 and up to 3600")
    return value


class Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"rgni {VERSION}")
        # After an upgrade the old module runs until it is reloaded.
        with contextlib.suppress(Problem):
            print(f"loaded module {read_status()[0].get('release', 'of an older release')}")
        parser.exit()


def selftest(arguments: argparse.Namespace) -> int:
    from rgni_tool.selftest import run_selftest  # Slow to import.

    return run_selftest(arguments, VERSION)


def add_selftest_options(command: argparse.ArgumentParser) -> None:
    add, role = command.add_argument, command.add_mutually_exclusive_group(required=True)
    role.add_argument("peer", nargs="?", metavar="PEER", help="the node that is serving")
    role.add_argument(
        "--serve",
        metavar="INTERFACE",
        help="answer tests on this interface or address until Ctrl-C",
    )
    add("-i", "--interface", dest="name", metavar="INTERFACE", help="ours (that of the route)")
    add("--seconds", type=seconds, default=2, help="how long each rate is measured (2)")
    add("--timeout", type=seconds, default=10, help="the longest wait for the peer (10)")
    add("--force", action="store_true", help="run although others, such as Lustre, use the port")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="rgni", description=ABOUT, epilog="See also rgni(8).")
    top.add_argument("--version", action=Version, nargs=0, help="show the release, and exit")
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    added = {}
    for run, summary in (
        (status, "show each interface and all problems; exit with 1 for ours, 3 for peers'"),
        (peers, "show each peer, and why it is slow or down"),
        (stats, "show counters and object counts"),
        (check, "tell why this node cannot talk to others, and what to change"),
        (selftest, "try the device and the path to another node, and print a report for a bug"),
        (disconnect, "close the sessions with peers, and fail what waits for them"),
        (forget, "disconnect peers, and take them off the list"),
        (quiesce, "drain and pause the traffic of this node or of an interface, losing nothing"),
        (resume, "end a quiesce"),
        (reset, "rebuild all verbs objects; sessions carry on"),
        (devices, "list the RDMA ports of this node"),
        (ping, "ask whether another node lives, without a connection"),
        (info, "ask another node for its version, state and counters, without a connection"),
    ):
        added[run] = commands.add_parser(run.__name__, help=summary, description=summary)
        added[run].set_defaults(run=run)
    for run in status, peers, stats:
        formats = added[run].add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print one JSON object")
        formats.add_argument("--prometheus", action="store_true", help="print Prometheus metrics")
    for run in devices, ping, info:
        added[run].add_argument("--json", action="store_true", help="print one JSON object")
    peer = "its NID, IPv4 address or host name"
    for run in ping, info:
        added[run].add_argument("peer", metavar="PEER", help=peer)
    for run, count in (check, "*"), (disconnect, "+"), (forget, "+"):
        added[run].add_argument("peers", nargs=count, metavar="PEER", help=peer)
    for run in ping, info, check:
        added[run].add_argument("--timeout", type=seconds, default=5, help="in seconds (5)")
    added[check].add_argument(
        "--log", action="store_true", help="put the warnings in the kernel's log, once for a boot"
    )
    interface = "only those with this name, address or NID, or on this network interface"
    for run in resume, reset:
        added[run].add_argument("name", nargs="?", metavar="INTERFACE", help=interface)
    added[quiesce].add_argument(
        "-i", "--interface", dest="name", metavar="INTERFACE", help=interface
    )
    added[peers].add_argument(
        "--all", action="store_true", help="with --prometheus, the healthy peers' metrics too"
    )
    added[peers].add_argument(
        "peer", nargs="?", metavar="PEER", help="only this peer, with its recent events"
    )
    added[stats].add_argument("--clear", action="store_true", help="then zero the counters")
    added[quiesce].add_argument(
        "seconds", nargs="?", type=integer, metavar="SECONDS", help="by default the quiesce_limit"
    )
    add_selftest_options(added[selftest])
    return top


def main(words: Sequence[str]) -> int:
    arguments = parser().parse_args(words)
    try:
        return int(arguments.run(arguments))
    except Problem as problem:
        print(f"rgni: {problem}", file=sys.stderr)
        return 1
