# SPDX-License-Identifier: GPL-2.0
"""Runs the `rgni` command in a guest, and reads its metrics."""

import re

from testlib.node import Node

SAMPLE = re.compile(r'(rgni_\w+)(\{\w+="[^"]*"(?:,\w+="[^"]*")*\})? ([\d.]+)')


def tool(node: Node, arguments: str, status: int = 0) -> str:
    """All that it printed. It must end with that status."""
    result = node.run(f"rgni {arguments}", check=False)
    assert result.returncode == status, result
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout + result.stderr


def metrics(text: str) -> dict[str, float]:
    """The samples of Prometheus's text format, each declared once and present once."""
    declared: list[str] = []
    samples = {}
    for line in text.splitlines():
        if line.startswith("# TYPE"):
            declared.append(line.split()[2])
        elif not line.startswith("# HELP"):
            sample = SAMPLE.fullmatch(line)
            assert sample, line
            name, labels, value = sample.groups("")
            assert name == declared[-1] and name + labels not in samples, line
            samples[name + labels] = float(value)
    assert len(set(declared)) == len(declared), declared
    return samples
