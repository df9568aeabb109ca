# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: what insmod, rmmod and `rdma link` do, without starting a program.

On the debug kernel, under emulation, starting one takes longer than the work itself.
"""

import ctypes
import os
import socket
import struct
from pathlib import Path

MODULES = Path("/usr/lib/modules", os.uname().release, "rgni")
DEVICE = Path("/sys/class/infiniband/rroce0")

NETLINK_RDMA, NLDEV, REQUEST_WITH_ACK, DUMP = 20, 5 << 10, 5, 0x301
GET, NEW_LINK, DELETE_LINK = 1, 3, 4
DEVICE_INDEX, DEVICE_NAME, NETDEV_NAME, LINK_TYPE = 1, 2, 51, 65

_libc = ctypes.CDLL(None, use_errno=True)


def _check(error):
    if error:
        raise OSError(error, os.strerror(error))


def load(module, options=""):
    image = (MODULES / f"{module}.ko").read_bytes()
    _check(_libc.init_module(image, len(image), options.encode()) and ctypes.get_errno())


def unload(module):
    _check(_libc.delete_module(module.encode(), os.O_NONBLOCK) and ctypes.get_errno())


def _ask_rdma(command, attributes):
    body = b"".join(
        struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
        for kind, value in attributes.items()
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as link:
        link.send(
            struct.pack("IHHII", 16 + len(body), NLDEV + command, REQUEST_WITH_ACK, 0, 0) + body
        )
        _check(-struct.unpack_from("i", link.recv(4096), 16)[0])


def add_device():
    _ask_rdma(NEW_LINK, {DEVICE_NAME: b"rroce0\0", LINK_TYPE: b"rroce\0", NETDEV_NAME: b"eth0\0"})


def delete_device():
    # Unloading the provider takes it too.
    if DEVICE.exists():
        _ask_rdma(DELETE_LINK, {DEVICE_INDEX: _device_index()})


def _device_index():
    """That of the only device, which is the first attribute of its description."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as link:
        link.send(struct.pack("IHHII", 16, NLDEV + GET, DUMP, 0, 0))
        return link.recv(4096)[20:24]
