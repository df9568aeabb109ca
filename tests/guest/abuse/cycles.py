# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest. Usage: cycles.py PEER FIRST_SEED COUNT

Each cycle loads all of rgni, moves traffic, and takes everything away under that traffic.
"""

import json
import sys
import time
from random import Random

import stack
import traffic

peer, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
orders = set()
for seed in range(first, first + count):
    random = Random(seed)
    up, down = (tuple(stack.shuffled(steps, random)) for steps in (stack.UP, stack.DOWN))
    orders.add(up + down)
    print(f"{time.monotonic():.0f} s, seed {seed}: {', '.join(up + down)}", file=sys.stderr)
    for step in up:
        stack.take(step)
    traffic.wait_for(traffic.start(peer, 1000, [random.choice([*traffic.SIZES])]), seconds=180)
    for step in down:
        stack.take(step)
    traffic.stop()
print(json.dumps({"orders": len(orders), **traffic.tally}))
