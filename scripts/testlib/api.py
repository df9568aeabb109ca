# SPDX-License-Identifier: GPL-2.0
"""rgni's interface for other modules, through tests/guest/probes/fabric_probe.c."""

from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from testlib.node import CommandError, Node

PARAMETERS = "/sys/module/fabric_probe/parameters"


def number(node: Node) -> str:
    """A node's address as the modules take it."""
    return hex(int(IPv4Address(node.address())))


@dataclass(frozen=True)
class Health:
    ailments: int
    events: int
    reason: str


class Caller:
    """The probe on a node, which gets a verbs device."""

    def __init__(self, node: Node, folder: Path, **options: object) -> None:
        self.node = node
        node.add_verbs_device()
        settings = " ".join(f"{name}={value}" for name, value in options.items())
        load = f"insmod {folder}/fabric_probe.ko address={number(node)} {settings}"
        node.run(f"modprobe rgni && {load}")

    def run(self, case: str) -> None:
        if self.node.run(f"echo {case} >{PARAMETERS}/run", check=False, timeout=180).returncode:
            raise CommandError(f"{case} failed:\n{self.node.log()}")

    def health(self) -> list[Health]:
        """Of each open domain. Asking acknowledges the events."""
        lines = (line.split("|") for line in self.node.read(f"{PARAMETERS}/health").splitlines())
        return [Health(int(ailments), int(events), reason) for ailments, events, reason in lines]
