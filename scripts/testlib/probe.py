# SPDX-License-Identifier: GPL-2.0
"""Single LNet transfers of any shape, through tests/guest/probes/lnet_probe.c."""

import functools
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from testlib.cluster import STOCK, TOP, Cluster, cache_path
from testlib.node import Node

PARAMETERS = "/sys/module/lnet_probe/parameters"


@functools.cache
def build_module(name: str, source: Path, *options: str, debug: bool, arm64: bool = False) -> Path:
    """Builds against the guests' kernel and rgni, and returns the folder of the result."""
    flavour = "arm64" if arm64 else "debug" if debug else "stock" if STOCK else "base"
    ours = TOP / "build" / flavour
    output = ours.with_name(f"{flavour}-{name}")
    output.mkdir(parents=True, exist_ok=True)
    kernel = cache_path(f"scripts/setup {flavour} && modules_build {flavour}")
    symbols = f"KBUILD_EXTRA_SYMBOLS={ours}/Module.symvers"
    # Kbuild would take these two from the environment.
    plain = "LUSTRE=", "RGNI_KUNIT=n"
    # Another run of the tests may be building the same.
    lock = "flock", f"{output}.lock"
    kbuild = TOP / "scripts/enter", TOP / "scripts/kbuild", kernel, source, output
    subprocess.run([*lock, *kbuild, "-s", symbols, *plain, *options], check=True)
    return output


def build(cluster: Cluster, *, debug: bool, arm64: bool = False) -> Path:
    """The folder of the probe modules, which is the same in the guests."""
    source = TOP / "tests/guest/probes"
    lustre = cluster.arm64_lustre if arm64 else cluster.lustre
    return build_module("probes", source, f"LUSTRE={lustre or ''}", debug=debug, arm64=arm64)


@dataclass(frozen=True)
class Buffer:
    """Starts `lead` bytes into a page. With a `piece`, it has only so many bytes of each page."""

    size: int
    lead: int = 0
    piece: int = 0
    gpu: bool = False

    def __str__(self) -> str:
        return f"layout {self.size} {self.lead} {self.piece} {int(self.gpu)}"


@dataclass(frozen=True)
class Counts:
    """Messages of floods that left and that failed, and PUTs to the served buffer."""

    sent: int
    failed: int
    received: int


class Probe:
    """The probe on a node whose LNet is up."""

    def __init__(self, node: Node, folder: Path, nid: str) -> None:
        self.node = node
        self.nid = nid
        node.run(f"insmod {folder}/lnet_probe.ko")

    @staticmethod
    def script(*commands: object) -> str:
        writes = (f"echo {shlex.quote(str(line))} >{PARAMETERS}/command" for line in commands)
        return " && ".join([*writes, f"read -r moved <{PARAMETERS}/moved", "echo $moved"])

    def run(self, *commands: object) -> int:
        """Returns the bytes that the last transfer moved. An error shows as its strerror."""
        return int(self.node.run(self.script(*commands)).stdout)

    def counts(self) -> Counts:
        return Counts(*map(int, self.node.read(f"{PARAMETERS}/counts").split()))

    def put(self, target: "Probe", source: Buffer, sink: Buffer, offset: int = 0) -> int:
        """Puts `source` at `offset` in `sink`, and checks that and the bytes around it."""
        target.run(sink, "offer")
        moved = self.run(source, f"fill 0 {source.size}", f"put {target.nid} {offset}")
        assert target.run("wait", f"check {offset} {moved}") == moved
        return moved

    def get(self, target: "Probe", source: Buffer, sink: Buffer, offset: int = 0) -> int:
        """Gets from `offset` in `source` into `sink`, and checks that and the bytes around it."""
        wanted = min(sink.size, source.size - offset)
        target.run(source, f"fill {offset} {wanted}", "offer")
        moved = self.run(sink, f"get {target.nid} {offset}", f"check 0 {wanted}")
        assert target.run("wait") == moved
        return moved
