# SPDX-License-Identifier: GPL-2.0
"""Runs Lustre's own test scripts in the guests, from the tree that they were given."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from testlib.cluster import TOP
from testlib.node import CommandError, Node, each

SUPPORT = TOP / "tests/guest/kgnilnd/lustre_suites"


@dataclass(frozen=True)
class Result:
    # PASS, FAIL or SKIP.
    verdict: str
    output: str

    @property
    def reason(self) -> str:
        """What the script gave for a failure or a skip."""
        found = re.search(r"(?:SKIP: \S+ test_\w+|@+ FAIL:) *(.*)", self.output)
        return found[1].strip() if found else ""


def script(lustre: Path, suite: str) -> Path:
    return lustre / "lustre/tests" / f"{suite}.sh"


def cases(lustre: Path, suite: str) -> dict[str, str]:
    """The text of each case, by name."""
    parts = re.split(r"^run_test (\w+)", script(lustre, suite).read_text(), flags=re.MULTILINE)
    return {
        name: text[text.find(f"test_{name}()") :]
        for name, text in zip(parts[1::2], parts[::2], strict=False)
    }


def prepare(nodes: Sequence[Node]) -> None:
    """Gives each node a verbs device, and a remote shell on eth1 for the first node to use."""

    def start(node: Node) -> None:
        node.add_verbs_device()
        # LNet gives each message at least this long, and the cases wait for some to expire.
        node.set_module_options("rgni", quiesce_limit=1)
        hosts = "".join(f"{other.address()} node{other.number}\n" for other in nodes)
        node.write("/etc/hosts", f"127.0.0.1 localhost\n{hosts}")
        node.run("ln -sf /bin/true /run/ksocklnd-config")
        node.run(f"python3 -SB {SUPPORT}/serve.py {node.address('eth1')}")

    each(nodes, start)


def run(
    node: Node, lustre: Path, suite: str, names: Sequence[str], timeout: float, **settings: object
) -> dict[str, Result]:
    """Runs the named cases, with settings such as NETTYPE in their environment."""
    tests = script(lustre, suite).parent
    environment = {"ONLY": " ".join(names), "CONFIG": SUPPORT / "config.sh", **settings}
    words = shlex.join(f"{name}={value}" for name, value in environment.items())
    # The framework puts its libtool wrappers first on PATH, unless it finds them there.
    path = f"PATH=$PATH:{tests.parent}/utils"
    command = f"cd {tests} && env {path} {words} bash {suite}.sh 2>&1"
    output = node.run(command, timeout=timeout, check=False).stdout
    print(output)
    found = re.finditer(
        rf"^== {suite} test (\w+):.*?^(PASS|FAIL|SKIP) \1 ", output, re.MULTILINE | re.DOTALL
    )
    results = {case[1]: Result(case[2], case[0]) for case in found}
    if missing := [name for name in names if name not in results]:
        raise CommandError(f"{suite}.sh gave no verdict on {' '.join(missing)}")
    return results
