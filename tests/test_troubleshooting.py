# SPDX-License-Identifier: GPL-2.0
"""Every error that the modules log has its place on the troubleshooting page."""

import re

from testlib.cluster import TOP

STRING = r'"((?:[^"\\]|\\.)*)"'
LOGGED = re.compile(r"pr_(?:err|warn)!\((.*?)\)[;,)\n]", re.DOTALL)
REASONS = re.compile(
    r"impl fmt::Display for (?:Cause|Failure|Lack|OpenError|Refusal) .*?\n}", re.DOTALL
)


def phrases():
    """The start of the longest fixed part of each message."""
    for path in (TOP / "rust").rglob("*.rs"):
        if {"tests", "tests.rs", "sim", "conformance", "roce"}.isdisjoint(path.parts):
            code = path.read_text().split("#[cfg(rgni_kunit)]\n#[")[0]
            for place in LOGGED.findall(code) + REASONS.findall(code):
                for text in re.findall(STRING, place, re.DOTALL):
                    longest = max(re.split(r"\{.*?}|\\.|[`:;,(]", text, flags=re.DOTALL), key=len)
                    yield " ".join(longest.split()[:4])


def test_each_logged_error_has_a_cure():
    page = (TOP / "Documentation/troubleshooting.md").read_text()
    found = set(filter(None, phrases()))
    assert len(found) > 50
    assert sorted(phrase for phrase in found if phrase not in page) == []
