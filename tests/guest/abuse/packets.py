# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: Ethernet frames of RoCEv2 over IPv4, made and mended by hand."""

import socket
import struct
import zlib

IP, UDP, BTH = 14, 34, 42
ICRC = 4
ALL_PROTOCOLS = 3
ROCE_PORT = struct.pack("!H", 4791)
# The fields that the ICRC takes as ones, from the IP header on.
VARIANT = (1, 8, 10, 11, 26, 27, 32)


def open_link(name):
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
    link.bind((name, 0))
    return link


def is_roce(frame):
    return frame[12:14] == b"\x08\x00" and frame[23] == 17 and frame[36:38] == ROCE_PORT


def seal(frame):
    """Gives a frame that lacks its ICRC that, and the right lengths and IP checksum."""
    frame = bytearray(frame)
    length = len(frame) + ICRC
    struct.pack_into("!H", frame, IP + 2, length - IP)
    struct.pack_into("!HH", frame, UDP + 4, length - UDP, 0)
    frame[IP + 10 : IP + 12] = bytes(2)
    struct.pack_into("!H", frame, IP + 10, -int.from_bytes(frame[IP:UDP]) % 0xFFFF)
    covered = frame[IP:]
    for at in VARIANT:
        covered[at] = 0xFF
    return frame + struct.pack("<I", zlib.crc32(b"\xff" * 8 + covered))
