# SPDX-License-Identifier: GPL-2.0
"""Captures as tshark shows them with our dissector."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from testlib.cluster import TOP


def tshark(path: Path, *options: str, protocol: str = "rgni") -> str:
    command = ["tshark", "-X", "lua_script:rgni.lua", "-r", "-", "-Y", protocol, *options]
    # Wireshark runs no Lua for root.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, path.open("rb") as packets:
        shutil.chown(shutil.copy(TOP / "tools/rgni.lua", home), "nobody")
        shutil.chown(home, "nobody")
        return subprocess.check_output(
            command,
            stdin=packets,
            text=True,
            user="nobody",
            group="nogroup",
            cwd=home,
            env={"HOME": home},
        )


def dissect(path: Path, *fields: str, protocol: str = "rgni") -> list[dict[str, str]]:
    """For each packet of that protocol, the values of each field."""
    wanted = (f"-e{field}" for field in ("_ws.lua.error", *fields))
    output = tshark(path, "-T", "fields", *wanted, protocol=protocol)
    rows = [line.split("\t") for line in output.splitlines()]
    assert rows and not any(row[0] for row in rows)
    return [dict(zip(fields, row[1:], strict=True)) for row in rows]
