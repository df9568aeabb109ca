# SPDX-License-Identifier: GPL-2.0
"""Links with offloads: a bridge for each rail, in a network namespace that has nothing else."""

import asyncio
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from vm import qemu
from vm.machine import BootError

# The most that a tap takes, so that the guests' own MTU decides.
MTU = 65521


def _links(plan: qemu.Plan) -> Iterator[str]:
    # Without an address, the namespace itself neither sends nor answers.
    mute = "addrgenmode none"
    queues = " multi_queue" if plan.cpus > 1 else ""
    for rail in qemu.RAILS:
        yield f"link add rail{rail} type bridge mcast_snooping 0"
        for node in range(1, plan.nodes + 1):
            tap = qemu.tap(node, rail)
            yield f"tuntap add {tap} mode tap vnet_hdr{queues}"
            yield f"link set {tap} {mute}"
            yield f"link set {tap} mtu {MTU} master rail{rail} up"
        yield f"link set rail{rail} {mute}"
        yield f"link set rail{rail} up"


@asynccontextmanager
async def namespace(plan: qemu.Plan) -> AsyncIterator[None]:
    """It lasts as long as a process in it, and that one ends with its input."""
    script = 'echo "$0" | ip -batch - && echo ready && exec cat'
    command = str(qemu.SCRIPTS / "enter"), "unshare", "--net", "sh", "-c", script
    holder = await asyncio.create_subprocess_exec(
        *command, "\n".join(_links(plan)), stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    assert holder.stdin and holder.stdout
    try:
        if not await holder.stdout.readline():
            raise BootError("--offloads needs network namespaces, bridges and /dev/net/tun")
        plan.namespace.symlink_to(f"/proc/{holder.pid}/ns/net")
        yield
    finally:
        holder.stdin.close()
        await holder.wait()
