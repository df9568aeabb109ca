# SPDX-License-Identifier: GPL-2.0
"""The previous release's modules, for a guest that has not been upgraded yet."""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from testlib import probe
from testlib.cluster import TOP, Cluster
from testlib.node import Node

COMMIT = "f591ffe362c7a30a6afe4312aaf8e14150f68bc7"
MODULES = ["rgni", "rgni_perf", "kgnilnd", "rdma_rroce"]


class NoHistoryError(Exception):
    """The checkout does not have the release."""


def build(cluster: Cluster, *, debug: bool) -> Path:
    """The folder of its modules, which is the same in the guests."""
    source = TOP / "build/previous" / COMMIT
    if not source.exists():
        git = ["git", "-c", "safe.directory=*", "-C", str(TOP), "archive", COMMIT]
        archive = subprocess.run(git, capture_output=True)
        if archive.returncode:
            raise NoHistoryError("the previous release is not in this checkout's history")
        source.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=source.parent) as folder:
            unpacked = Path(folder, "source")
            unpacked.mkdir()
            subprocess.run(["tar", "-xC", unpacked], input=archive.stdout, check=True)
            # Another run may have been quicker.
            with suppress(OSError):
                unpacked.rename(source)
    # The old build makes its own symbols.
    options = f"LUSTRE={cluster.lustre or ''}", "KBUILD_EXTRA_SYMBOLS="
    return probe.build_module("previous", source, *options, debug=debug)


def install(node: Node, folder: Path | None) -> None:
    """From now on modprobe takes the modules from a folder, or without one its own."""
    lines = [f"install {it} insmod {folder}/{it}.ko $CMDLINE_OPTS" for it in MODULES if folder]
    node.write("/etc/modprobe.d/test-release.conf", "\n".join(lines))


def loaded_from(node: Node, folder: Path) -> set[str]:
    """The loaded modules that are those of the folder, by their build ids."""
    return {
        name
        for name in MODULES
        if (path := folder / f"{name}.ko").exists()
        and (note := _build_id(node, name))
        and note in path.read_bytes()
    }


def _build_id(node: Node, module: str) -> bytes:
    dump = f"od -An -v -tx1 /sys/module/{module}/notes/.note.gnu.build-id"
    return bytes.fromhex(node.run(dump, check=False).stdout)
