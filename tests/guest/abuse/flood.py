# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest. Usage: flood.py FIRST_SOURCE SOURCES RATE

Waits for this node's next connection request, and then repeats it, with a new nonce from
another address each time, at most RATE times a second, until SIGTERM. None is ever confirmed.
Prints how many it sent.
"""

import itertools
import json
import os
import signal
import socket
import struct
import sys
import time
from ipaddress import IPv4Address

from packets import BTH, ICRC, IP, is_roce, open_link, seal

MAD = BTH + 12 + 8
SOURCE, PAYLOAD = MAD + 44, MAD + 60
REQUEST = b"RGNI\x01"

first, sources, rate = int(IPv4Address(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3])
link = open_link("eth0")
open("/run/flood.listening", "w").close()
while True:
    frame, (_, _, direction, *_) = link.recvfrom(1 << 16)
    if (
        direction == socket.PACKET_OUTGOING
        and is_roce(frame)
        and frame[PAYLOAD:].startswith(REQUEST)
    ):
        break

request = bytearray(frame[:-ICRC])
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(json.dumps({"sent": sent}))))
start = time.monotonic()
for sent in itertools.count():
    if (early := start + sent / rate - time.monotonic()) > 0:
        time.sleep(early)
    for at in IP + 12, SOURCE:
        struct.pack_into("!I", request, at, first + sent % sources)
    request[PAYLOAD + 8 : PAYLOAD + 16] = os.urandom(8)
    link.send(seal(request))
