# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest. Usage: mutate.py INSIDE OUTSIDE SEED

Passes frames between two interfaces, and spoils some of the RoCE packets that go out. They keep
a right ICRC, and mostly their place in a live connection, so they reach every layer.
"""

import json
import select
import signal
import socket
import sys
from collections import Counter
from random import Random

from packets import BTH, ICRC, is_roce, open_link, seal

BTH_SIZE, DATAGRAM = 12, 0x64
# The headers of the transport, a MAD, a frame and LNet all lie within so many bytes.
HEADERS = 200
TELLING = (0, 1, 2, 0x7F, 0x80, 0xFE, 0xFF)
SPOILED, EXTRA_COPIES = 0.15, 2

random = Random(int(sys.argv[3]))
tally = Counter()


def spoil(frame, how):
    frame = bytearray(frame[:-ICRC])
    # A spoiled BTH stops a packet early, so that gets the smaller share.
    first = BTH if random.random() < 0.3 or len(frame) == BTH + BTH_SIZE else BTH + BTH_SIZE
    for _ in range(random.choice((1, 1, 2, 8))):
        at = random.randrange(first, min(len(frame), BTH + HEADERS))
        match random.randrange(3):
            case 0:
                frame[at] ^= 1 << random.randrange(8)
            case 1:
                frame[at] = random.choice(TELLING)
            case 2:
                frame[at : at + 4] = random.randbytes(len(frame[at : at + 4]))
    if random.random() < 0.1:
        del frame[random.randrange(BTH + BTH_SIZE, len(frame) + 1) // 4 * 4 + 2 :]
    tally[f"{'datagrams' if frame[BTH] == DATAGRAM else 'packets'} {how}"] += 1
    return seal(frame)


def outgoing(frame):
    if not is_roce(frame):
        return [frame]
    first = spoil(frame, "in place") if random.random() < SPOILED else frame
    return [first, *(spoil(frame, "as copies") for _ in range(EXTRA_COPIES))]


inside, outside = map(open_link, sys.argv[1:3])
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(json.dumps(tally))))
while True:
    for link in select.select([inside, outside], [], [])[0]:
        frame, (_, _, direction, *_) = link.recvfrom(1 << 16)
        if direction == socket.PACKET_OUTGOING:
            continue
        if link is outside:
            inside.send(frame)
        else:
            for copy in outgoing(frame):
                outside.send(copy)
