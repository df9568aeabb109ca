# SPDX-License-Identifier: GPL-2.0
"""An interface of our own, and checked traffic on it, through the functions of rgni-perf."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from rgni_tool.interruption import uninterrupted
from rgni_tool.names import as_number
from rgni_tool.node import FOLDER, Problem, Record, read_status
from rgni_tool.programs import call, find_program

# In the order of unloading.
MODULES = ("rgni_perf", "rgni")


@cache
def rgni_perf() -> ModuleType:
    """Its runs then belong to our process, and end with it even if that is killed."""
    program = ModuleType("rgni_perf")
    with open(path := find_program("rgni-perf")) as file:
        exec(compile(file.read(), path, "exec"), vars(program))
    if not hasattr(program, "begin"):
        raise Problem(f"{path} is of an older release; install the tools again")
    return program


@contextmanager
def perf_device() -> Iterator[Any]:
    try:
        with rgni_perf().Module() as device:
            yield device
    except rgni_perf().Problem as problem:
        raise Problem(problem) from None
    except OSError as error:
        raise Problem(f"rgni_perf: {error.strerror}; see dmesg") from None


def is_loaded(module: str) -> bool:
    return os.path.exists(f"/sys/module/{module}")


def perf_interfaces() -> list[Record]:
    interfaces = read_status()[1] if os.path.exists(FOLDER) else []
    return [it for it in interfaces if it["interface"].startswith("perf")]


class PerfInterface:
    """That of rgni_perf on one address. `close` leaves the node as it was found."""

    def __init__(self, address: Record) -> None:
        self.local: str = address["local"]
        self.link: str = address["link"]
        self.label: str = address["label"]
        self._index = socket.if_nametoindex(self.link)
        self.name = f"perf{self._index}"
        self.served: Record | None = None
        self._opened = False
        # The kernel frees this name however we end.
        self._lock = socket.socket(socket.AF_UNIX)
        try:
            self._lock.bind(f"\0rgni-selftest-{self.name}")
        except OSError:
            raise Problem(f"another `rgni selftest` is using {self.link}") from None
        if any(
            it["interface"] == self.name or it["local"] == self.local for it in perf_interfaces()
        ):
            raise Problem(
                f"rgni-perf has {self.link} open; if nobody needs that, "
                f"close it with `rgni-perf stop {self.link}`"
            )
        self._absent = [module for module in MODULES if not is_loaded(module)]

    def open(self) -> None:
        with uninterrupted():
            if not is_loaded("rgni_perf"):
                call("modprobe", "rgni_perf")
            with perf_device() as device:
                device.call_on(self.label, "serve")
            self._opened = True

    def status(self) -> Record:
        for interface in perf_interfaces():
            if interface["local"] == self.local:
                return interface
        raise Problem(f"something else has closed {self.name}")

    def close(self) -> None:
        with uninterrupted():
            try:
                if self._opened and is_loaded("rgni_perf"):
                    with perf_device() as device:
                        address = as_number(self.local)
                        self.served = device.call("stop", ifindex=self._index, address=address)
                # A server holds no reference to its module, so rmmod would not spare it.
                if not perf_interfaces():
                    for module in filter(is_loaded, self._absent):
                        if not os.listdir(f"/sys/module/{module}/holders"):
                            call("rmmod", module)
            except Problem as problem:
                raise Problem(f"cannot clean up: {problem}") from None


class Run:
    """Checked traffic to a peer. It advances only in `totals`, and ends with its device."""

    def __init__(self, device: Any, label: str, peer: str, options: Sequence[str]) -> None:
        self._device = device
        self._options = rgni_perf().parser().parse_args(["run", *options, "--", label, peer])
        rgni_perf().begin(device, self._options, rgni_perf().peer_address(peer))

    def totals(self, milliseconds: int = 200) -> Record:
        """Those of `rgni-perf run --json`, after so much more work."""
        state = self._device.call("drive", milliseconds=milliseconds)
        return dict(rgni_perf().summarize(self._options, state))

    def halt(self) -> None:
        """It sends no more, and verifies what it has sent."""
        self._device.call("halt")
