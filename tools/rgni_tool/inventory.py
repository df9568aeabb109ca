# SPDX-License-Identifier: GPL-2.0
"""What a bug report must say of a node: its system, device, settings and kernel log."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import time
from collections.abc import Iterator

from rgni_tool.node import FOLDER, Record, read

# Every other file is taken whole, so new limits and quirks appear by themselves.
NOT_DESCRIPTIVE = ("control", "peers", "stats")
ADAPTER_FILES = {
    "model": "hca_type",
    "board": "board_id",
    "revision": "hw_rev",
    "pci_vendor": "device/vendor",
    "pci_device": "device/device",
    "pci_speed": "device/current_link_speed",
    "pci_width": "device/current_link_width",
    "iommu": "device/iommu_group/type",
}
LOG_WORDS = ("rgni", "rroce", "rdma", "infiniband", "dma", "iommu", "AMD-Vi", "smmu", "swiotlb")
LOG_LINES = 40

Section = tuple[str, Record]


def text_of(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def link_target(path: str) -> str:
    return os.path.basename(os.path.realpath(path)) if os.path.exists(path) else ""


def present(fields: Record) -> Record:
    return {key: value for key, value in fields.items() if value != ""}


def system() -> Record:
    named = re.search(r'^PRETTY_NAME="?([^"\n]*)', text_of("/etc/os-release"), re.MULTILINE)
    return {
        "date": time.strftime("%FT%TZ", time.gmtime()),
        "os": named[1] if named else "unknown",
        "kernel": os.uname().release,
        "machine": os.uname().machine,
        "cpus": os.cpu_count(),
        "page_size": os.sysconf("SC_PAGE_SIZE"),
    }


def network_interface(link: str) -> Record:
    folder = f"/sys/class/net/{link}"
    fields = {key: text_of(f"{folder}/{key}") for key in ("operstate", "mtu", "speed", "mode")}
    return present({"name": link, "driver": link_target(f"{folder}/device/driver"), **fields})


def adapter(device: str) -> Record:
    folder = f"/sys/class/infiniband/{device}"
    return present(
        {
            "device": device,
            "driver": link_target(f"{folder}/device/driver"),
            "firmware": text_of(f"{folder}/fw_ver") or "none",
            "bus_address": link_target(f"{folder}/device"),
            **{key: text_of(f"{folder}/{name}") for key, name in ADAPTER_FILES.items()},
        }
    )


def module_records(ours: Record) -> Iterator[Section]:
    """The lines that are not about another device, port or interface."""
    for name in sorted(set(os.listdir(FOLDER)).difference(NOT_DESCRIPTIVE)):
        wanted = True
        for kind, fields in read(name):
            # A line that names no owner continues the one before.
            if owners := [key for key in ("device", "port", "interface", "local") if key in fields]:
                wanted = all(fields[key] == ours.get(key, fields[key]) for key in owners)
            if wanted:
                yield kind, fields


def parameters(module: str) -> Record:
    paths = sorted(glob.glob(f"/sys/module/{module}/parameters/*"))
    return {os.path.basename(path): text_of(path) for path in paths}


def describe(link: str, ours: Record) -> Iterator[Section]:
    """If our interface has no device, all are described."""
    yield "system", system()
    yield "netdev", network_interface(link)
    devices = sorted(map(os.path.basename, glob.glob("/sys/class/infiniband/*")))
    for device in [ours["device"]] if "device" in ours else devices:
        yield "adapter", adapter(device)
    if os.path.exists(FOLDER):
        yield from module_records(ours)
    if settings := parameters("rgni_perf"):
        yield "rgni_perf", settings


class KernelLog:
    """What the kernel logs from now on."""

    def __init__(self) -> None:
        self._file = None
        with contextlib.suppress(OSError):
            self._file = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._file, 0, os.SEEK_END)

    def _records(self) -> Iterator[str]:
        while self._file is not None:
            try:
                yield os.read(self._file, 8192).decode(errors="replace")
            except BrokenPipeError:  # The ring has overtaken us.
                continue
            except OSError:
                return

    def lines(self, link: str) -> list[str]:
        """Those about RDMA or its devices. The first ones tell the cause."""
        if self._file is None:
            return ["cannot read /dev/kmsg"]
        words = [*LOG_WORDS, link]
        for folder in glob.glob("/sys/class/infiniband/*"):
            words += os.path.basename(folder), link_target(f"{folder}/device")
        about = re.compile("|".join(map(re.escape, filter(None, words))), re.IGNORECASE)
        found = []
        for record in self._records():
            head, _, text = record.splitlines()[0].partition(";")
            if about.search(text):
                found.append(f"[{int(head.split(',')[2]) / 1e6:.3f}] {text}")
        if len(found) > LOG_LINES:
            found[LOG_LINES:] = [f"and {len(found) - LOG_LINES} more; see dmesg"]
        return found
