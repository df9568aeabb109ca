# SPDX-License-Identifier: GPL-2.0
"""Who else would feel it if a port were loaded to the full."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from rgni_tool.names import own_addresses
from rgni_tool.node import Problem, Record, full_name, read_status
from rgni_tool.perf import is_loaded
from rgni_tool.programs import call

# These have QPs on every port. Ours are known by their interfaces.
RESIDENTS = ("ib_core", "ib_ipoib", "rgni")


def rgni_interfaces(ours: Record) -> Iterator[str]:
    for it in read_status()[1]:
        same_port = all(it.get(key) == ours.get(key) for key in ("device", "port"))
        if same_port and full_name(it) != full_name(ours):
            yield full_name(it)


def lnet_interfaces(link: str) -> Iterator[str]:
    if not is_loaded("lnet"):
        return
    try:
        nets = call("lnetctl", "net", "show")
    except Problem:  # LNet is not configured.
        return
    addresses = {it["local"] for it in own_addresses() if it["link"] == link}
    for address, net in re.findall(r"nid: ([0-9.]+)@(\w+)", nets):
        if address in addresses:
            yield f"{address}@{net}"


def qp_owners(ours: Record) -> Iterator[str]:
    port = f"{ours['device']}/{ours['port']}"
    try:
        listing = call("rdma", "-j", "resource", "show", "qp", "link", port)
    except Problem as problem:
        raise Problem(f"cannot tell who else uses {port}: {problem}") from None
    for qp in json.loads(listing or "[]"):
        owner = qp.get("comm", "another program").strip("[]")
        if qp.get("type") in ("RC", "UC") and ("pid" in qp or owner not in RESIDENTS):
            yield f"queue pairs of {owner}"


def other_users(ours: Record, link: str) -> list[str]:
    found = [*rgni_interfaces(ours), *lnet_interfaces(link)]
    if "device" in ours:
        found += qp_owners(ours)
    return list(dict.fromkeys(found))
