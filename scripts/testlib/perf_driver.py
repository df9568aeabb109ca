# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: many rgni-perf commands for one start of Python, which emulation makes slow.

Usage: perf_driver.py [PID_FILE] <COMMANDS

Each line of input is a command's arguments, and gets a line of JSON. They run one after another;
with PID_FILE they run side by side, and SIGINT to that process is passed on to them all.
"""

import io
import json
import os
import runpy
import shutil
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress

TOOL = runpy.run_path(str(shutil.which("rgni-perf")))


def call(command: str) -> None:
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            status = TOOL["main"](command.split())
        except SystemExit as stop:
            status = stop.code
    result = json.loads(stdout.getvalue()) if stdout.getvalue().startswith("{") else {}
    line = {"command": command, "status": status, "stderr": stderr.getvalue(), **result}
    os.write(1, f"{json.dumps(line)}\n".encode())


def call_together(commands: list[str], pid_file: str) -> None:
    children = []
    for command in commands:
        if not (child := os.fork()):
            call(command)
            os._exit(0)
        children.append(child)

    def interrupt(*_: object) -> None:
        for child in children:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGINT)

    signal.signal(signal.SIGINT, interrupt)
    with open(pid_file, "w") as file:
        print(os.getpid(), file=file)
    while children:
        children.remove(os.wait()[0])
    os.unlink(pid_file)


if __name__ == "__main__":
    lines = sys.stdin.read().splitlines()
    if sys.argv[1:]:
        call_together(lines, sys.argv[1])
    else:
        for text in lines:
            call(text)
