# SPDX-License-Identifier: GPL-2.0
"""One guest of a running cluster."""

import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import CompletedProcess

from vm import wire

SUBNETS = {"eth0": "192.0.2", "eth1": "198.51.100"}
TIMEOUT = 120.0
# Every wait may last so many times its limit. The tests raise it for the debug kernel.
SLOWNESS = 1
# The verbs provider under everything that names none.
PROVIDER = os.environ.get("RGNI_PROVIDER", "rroce")


class CommandError(AssertionError):
    """A guest's command failed, or took too long."""


def wait_until[T](condition: Callable[[], T | None], timeout: float = 30, what: str = "") -> T:
    """Polls until the condition gives something true, and returns that."""
    timeout *= SLOWNESS
    deadline = time.monotonic() + timeout
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        if now > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or 'a condition'}")
        # Asking must leave a slow guest time for what is awaited.
        time.sleep(min(max(0.2, now - asked), 2))


def each[T](nodes: Iterable["Node"], action: Callable[["Node"], T]) -> list[T]:
    """Does the same on several nodes at once."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, nodes))


def _settings(options: dict[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]


class Job:
    """A command that is running in a guest."""

    def __init__(self, node: "Node", command: str, stdin: str, *options: str) -> None:
        self._name = f"node {node.number}: {command}"
        # Files, since a pipe would stall a talkative job that nobody is waiting for.
        self._stdout = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._stderr = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._client = subprocess.Popen(
            [node.folder / "bin/on", *options, "--stdin", str(node.number), command],
            stdin=subprocess.PIPE,
            stdout=self._stdout,
            stderr=self._stderr,
        )
        assert self._client.stdin
        with self._client.stdin as pipe:
            pipe.write(stdin.encode())

    @property
    def running(self) -> bool:
        return self._client.poll() is None

    def wait(self, timeout: float = TIMEOUT, *, check: bool = True) -> CompletedProcess[str]:
        timeout *= SLOWNESS
        try:
            self._client.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self._error(f"still running after {timeout} s", self.kill()) from None
        result = self._result()
        if check and result.returncode:
            raise self._error(f"exit status {result.returncode}", result)
        return result

    def kill(self) -> CompletedProcess[str]:
        """Kills the command's process group, and returns its output so far."""
        self._client.kill()
        return self._result()

    def _result(self) -> CompletedProcess[str]:
        status = self._client.wait()
        self._stdout.seek(0)
        self._stderr.seek(0)
        return CompletedProcess(self._name, status, self._stdout.read(), self._stderr.read())

    def _error(self, reason: str, result: CompletedProcess[str]) -> CommandError:
        return CommandError(f"{self._name}\n{reason}\n{result.stdout}{result.stderr}")


class Node:
    def __init__(self, folder: Path, number: int) -> None:
        self.folder = folder
        self.number = number
        self.provider = PROVIDER
        self.is_arm64 = number == 1 and (folder / "arm64").exists()
        self._console = folder / f"node{number}.log"
        self._mark = 0

    def __repr__(self) -> str:
        return f"node{self.number}"

    def address(self, interface: str = "eth0") -> str:
        return f"{SUBNETS[interface]}.{self.number}"

    def background(self, command: str, *, stdin: str = "") -> Job:
        return Job(self, command, stdin)

    def run(
        self, command: str, *, timeout: float = TIMEOUT, check: bool = True, stdin: str = ""
    ) -> CompletedProcess[str]:
        """Runs a command with bash, and raises CommandError if it fails."""
        return self.background(command, stdin=stdin).wait(timeout, check=check)

    def urgently(self, command: str, *, timeout: float = TIMEOUT, stdin: str = "") -> str:
        """The output of a short command, which would take seconds if it queued behind traffic."""
        return Job(self, command, stdin, "--urgent").wait(timeout).stdout

    def succeeds(self, command: str) -> bool:
        return self.run(command, check=False).returncode == 0

    def read(self, path: str) -> str:
        """Starts no process, so that polling leaves the guest's CPU to what it watches."""
        with socket.socket(socket.AF_UNIX) as cluster:
            cluster.settimeout(TIMEOUT * SLOWNESS)
            cluster.connect(str(self.folder / f"node{self.number}.sock"))
            cluster.sendall(wire.pack(wire.READ, payload=os.fsencode(path)))
            with cluster.makefile("rb") as replies:
                kind, _, text = wire.read(replies) or (wire.STDERR, 0, b"the node is down")
        if kind != wire.STDOUT:
            raise CommandError(f"node {self.number}: read {path}\n{text.decode()}")
        return text.decode(errors="replace").rstrip("\n")

    def write(self, path: str, value: object) -> None:
        self.urgently(f"cat >{shlex.quote(path)}", stdin=f"{value}\n")

    def mark(self) -> int:
        """Makes `log` start here, and returns the position."""
        self._mark = self._console.stat().st_size
        return self._mark

    def log(self, since: int | None = None) -> str:
        """The kernel's log since a mark, by default the last. Also works on a dead guest."""
        text = self._console.read_bytes()[self._mark if since is None else since :]
        return text.decode(errors="replace").replace("\r", "")

    def wait_for_log(self, pattern: str, timeout: float = 30) -> re.Match[str]:
        what = f"{pattern!r} in the log of {self}"
        return wait_until(lambda: re.search(pattern, self.log(), re.MULTILINE), timeout, what)

    def modprobe(self, module: str, **options: object) -> None:
        self.run(shlex.join(["modprobe", module, *_settings(options)]))

    def set_module_options(self, module: str, **options: object) -> None:
        """Writes a modprobe file, for a module that something else will load."""
        self.write(
            f"/etc/modprobe.d/test-{module}.conf",
            " ".join(["options", module, *_settings(options)]),
        )

    def has_module(self, module: str) -> bool:
        return self.succeeds(f"modinfo -n {module}")

    def add_verbs_device(self, interface: str = "eth0", driver: str | None = None) -> str:
        """Adds rroce0 on eth0, rxe1 on eth1 and so on, unless it is there. Returns the name."""
        driver = driver or self.provider
        name = driver + interface.removeprefix("eth")
        add = f"rdma link add {name} type {driver} netdev {interface}"
        self.run(f"[ -e /sys/class/infiniband/{name} ] || {add}")
        return name

    def pause_lockdep(self) -> None:
        """Until the guest's reset. One report about Lustre's own code would end it for good."""
        switch = "/proc/sys/kernel/prove_locking"
        self.run(f"[ ! -e {switch} ] || echo 0 >{switch}")

    def netem(self, settings: str = "", interface: str = "eth0") -> None:
        """Impairs what the node sends, as in "loss 5%"; no settings, no impairment.

        Call it once before the traffic starts: swapping in the qdisc can fail a transmit,
        which breaks an rxe queue pair for good. Later calls only change its settings.
        """
        # netem keeps these settings unless they are given again.
        unset = [f"{name} 0%" for name in ("corrupt", "reorder") if name not in settings]
        netem = " ".join(["netem limit 10000", *unset, settings])
        self.urgently(f"tc qdisc replace dev {interface} root handle 1: {netem}")

    def stop_gro(self) -> None:
        """If rroce is loaded, qdiscs, rules and captures see its packets one by one from now on."""
        switch = "/sys/module/rdma_rroce/parameters/gro"
        self.run(f"[ ! -e {switch} ] || echo 0 >{switch}")

    def set_link(self, interface: str = "eth0", *, up: bool) -> None:
        self.urgently(f"ip link set {interface} {'up' if up else 'down'}")

    def control(self, action: str) -> None:
        """One of kill, start, reboot (without a shutdown), freeze and thaw."""
        subprocess.run([self.folder / "bin/guest", action, str(self.number)], check=True)

    def reset(self) -> None:
        """Ends all jobs, unloads all modules, and restores the network."""
        self.run("/usr/lib/vm/reset")
