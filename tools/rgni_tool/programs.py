# SPDX-License-Identifier: GPL-2.0
"""Runs other programs for the self-test, out of the reach of Ctrl-C."""

from __future__ import annotations

import os
import subprocess
import sys

from rgni_tool.interruption import uninterrupted
from rgni_tool.node import Problem


def find_program(name: str) -> str:
    """Beside this command first, since sudo's PATH may lack that folder."""
    for folder in os.path.dirname(sys.argv[0]), *os.get_exec_path(), "/usr/sbin", "/sbin":
        if folder and os.path.isfile(path := os.path.join(folder, name)):
            return path
    raise Problem(f"cannot find {name}; install it, or add its folder to PATH")


def call(name: str, *words: str) -> str:
    """What a short command prints. If it fails, its complaint is raised."""
    with uninterrupted():
        done = subprocess.run(
            [find_program(name), *words],
            capture_output=True,
            errors="replace",
            start_new_session=True,
        )
    if done.returncode:
        raise Problem(" ".join(done.stderr.split()) or f"{name} ended with {done.returncode}")
    return done.stdout
