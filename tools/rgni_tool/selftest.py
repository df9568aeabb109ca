# SPDX-License-Identifier: GPL-2.0
"""Tries a device and a path with checked traffic, and prints a report for a bug."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import textwrap
import time
from collections.abc import Iterable

from rgni_tool.inquiry import ask, route
from rgni_tool.interruption import Interrupted, catch_signals
from rgni_tool.inventory import KernelLog, describe
from rgni_tool.names import locate, own_addresses
from rgni_tool.node import Problem, Record
from rgni_tool.perf import PerfInterface
from rgni_tool.sharing import other_users
from rgni_tool.trials import Impasse, Skipped, Trials

WIDTH, MARGIN = 100, 12


def find_address(name: str) -> Record:
    """The address of ours that a network interface, an address or a NID means."""
    name, known = name.strip(), own_addresses()
    found = [it for it in known if it["label"] == name]
    found = found or [it for it in known if it["label"].lower() == name.lower()]
    if not found and ("@" in name or name[:1].isdecimal()):
        address = locate(name)[0]
        found = [it for it in known if it["local"] == address]
    if not found:
        choice = ", ".join(f"{it['label']} ({it['local']})" for it in known if it["link"] != "lo")
        raise Problem(f"{name!r} is no interface with an IPv4 address here; there are: {choice}")
    label = found[0]["label"]
    first = next(it for it in known if it["label"] == label)
    if first is not found[0]:
        raise Problem(f"the test needs the first address of {label}, {first['local']}, not {name}")
    return first


def print_fields(title: str, fields: Record) -> None:
    lines = [title.ljust(MARGIN - 1)]
    for key, value in fields.items():
        pair = f'{key}="{value}"' if " " in str(value) or value == "" else f"{key}={value}"
        if len(lines[-1]) + len(pair) >= WIDTH:
            lines.append(" " * (MARGIN - 1))
        lines[-1] += f" {pair}"
    print("\n".join(lines), flush=True)


def print_step(name: str, verdict: str, words: str) -> None:
    print(f"{name:{MARGIN}}{verdict:9}{words}".rstrip(), flush=True)


def print_lines(title: str, lines: Iterable[str]) -> None:
    if text := textwrap.indent("\n".join(lines), " " * MARGIN):
        print(title.ljust(MARGIN) + text[MARGIN:])


def nonzero(counters: Record) -> Record:
    return {key: count for key, count in counters.items() if count}


def begin(ours: PerfInterface, title: str, force: bool) -> bool:
    """Opens the interface, and prints the head of the report. Returns whether it opened."""
    status: Record = {}
    refusal, others = None, []
    try:
        ours.open()
    except Problem as problem:
        refusal = str(problem)
    else:
        status = ours.status()
        try:
            others = other_users(status, ours.link)
        except Problem as problem:
            if not force:
                raise Problem(f"{problem}; --force runs the test all the same") from None
    if others and not force:
        raise Problem(
            f"the port of {ours.link} is in use by {', '.join(others)}, and the test would "
            "compete for its bandwidth; --force runs it all the same"
        )
    print(f"{title}\n")
    for kind, fields in describe(ours.link, status):
        print_fields(kind, fields)
    print_lines("shared with", others)
    print()
    if refusal:
        print_step("interface", "FAILED", refusal)
    return not refusal


def take_steps(trials: Trials) -> tuple[bool, str]:
    """Whether all went well, and the verdict in words."""
    steps = trials.steps()
    left, failed, passed, interrupted = list(steps), [], 0, False
    try:
        for name, step in steps.items():
            try:
                print_step(name, "ok", step())
                passed += 1
            except Skipped as reason:
                print_step(name, "skipped", str(reason))
            except Problem as problem:
                print_step(name, "FAILED", str(problem))
                failed.append(name)
                if isinstance(problem, Impasse):
                    left.remove(name)
                    break
            left.remove(name)
    except Interrupted:
        interrupted = True
    for name in left:
        print_step(name, "not run", "")
    print()
    with contextlib.suppress(Problem):
        print_fields("counters", nonzero(trials.counters()))
        print_lines("events", (it["text"] for it in trials.peer().get("events", [])))
        if not left:
            answer = ask("info", trials.ours.local, trials.theirs, trials.timeout)
            print_fields("at the peer", nonzero(answer["counters"]))
    verdict = "INTERRUPTED" if interrupted else "PASSED"
    if failed:
        verdict = f"FAILED ({', '.join(failed)})"
    return not (failed or interrupted), f"{verdict}: {passed} of {len(steps)} steps passed"


def wait_for_tests(ours: PerfInterface) -> None:
    with contextlib.suppress(Interrupted):
        print(
            f"Serving. Run `rgni selftest {ours.local}` on the other node, then press Ctrl-C here."
        )
        sys.stdout.flush()
        while ours.status():
            time.sleep(1)
    print()


def judge_served(served: Record) -> tuple[bool, str]:
    words = f"served {served['runs']} runs and {served['messages']} messages"
    found = {key: count for key, count in nonzero(served).items() if key.startswith("fault.")}
    if faults := ", ".join(f"{count} {key.removeprefix('fault.')}" for key, count in found.items()):
        return False, f"FAILED: {words}; verification failed: {faults}"
    return True, f"{words}, and found no bad data"


def report(arguments: argparse.Namespace, version: str) -> bool:
    theirs = None if arguments.peer is None else locate(arguments.peer)[0]
    name = arguments.name if theirs else arguments.serve
    ours = PerfInterface(find_address(route(theirs) if theirs and name is None else name))
    title = f"rgni {version} self-test " + (
        f"from {ours.local} to {theirs}" if theirs else f"server on {ours.local}"
    )
    log = KernelLog()
    works, verdict = False, "FAILED (interface): it did not open"
    try:
        if begin(ours, title, arguments.force):
            if theirs:
                trials = Trials(ours, theirs, arguments.seconds, arguments.timeout)
                works, verdict = take_steps(trials)
            else:
                wait_for_tests(ours)
    finally:
        ours.close()
    if ours.served and not theirs:
        works, verdict = judge_served(ours.served)
    print_lines("kernel log", log.lines(ours.link))
    print(f"\nResult: {verdict}", flush=True)
    return works


def run_selftest(arguments: argparse.Namespace, version: str) -> int:
    if os.geteuid() != 0:
        raise Problem("only root can do this")
    if arguments.serve is not None and arguments.name is not None:
        raise Problem("--serve names the interface, so leave out --interface")
    catch_signals()
    try:
        return 0 if report(arguments, version) else 1
    except Interrupted:
        raise Problem("interrupted") from None
    except BrokenPipeError:
        # Python would try the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        raise Problem(str(error)) from None
