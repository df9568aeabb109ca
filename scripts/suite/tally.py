# SPDX-License-Identifier: GPL-2.0
"""The closing count of a run."""

from collections import Counter
from collections.abc import Iterable

from suite.journal import Journal


class Tally:
    def __init__(self, journals: Iterable[Journal]) -> None:
        self.passed = 0
        self.failed: list[str] = []
        self.skipped: Counter[str] = Counter()
        self.commits: Counter[str] = Counter()
        self.parts: list[str] = []
        self.unfinished: list[str] = []
        for journal in journals:
            self._add(journal)

    def _add(self, journal: Journal) -> None:
        tests, entries = journal.planned(), journal.entries()
        if tests is None:
            self.unfinished.append(f"{journal.part} (all)")
            return
        done, seconds = 0, 0.0
        for entry in filter(None, map(entries.get, tests)):
            if entry.state == "started":
                if journal.is_claimed(entry.test):
                    continue
                entry.result.failed = [f"{entry.test} (interrupted)"]
            done, seconds = done + 1, seconds + entry.seconds
            self.passed += entry.result.passed
            self.failed += [f"{journal.part}: {name}" for name in entry.result.failed]
            self.skipped.update(entry.result.skipped)
            self.commits[entry.commit] += 1
        self.parts.append(f"{journal.part}: {done} of {len(tests)} run, in {seconds / 60:.1f} min")
        if done < len(tests):
            self.unfinished.append(f"{journal.part} ({len(tests) - done})")

    def show(self) -> None:
        print("", *self.parts, sep="\n")
        if self.commits:
            print("run on:", ", ".join(f"{name} ({n})" for name, n in self.commits.items()))
        for reason, count in self.skipped.items():
            print(f"skipped ({count}): {reason}")
        for name in self.failed:
            print(f"FAILED: {name}")
        if self.unfinished:
            print("NOT RUN YET:", ", ".join(self.unfinished))
        print(f"{self.passed} passed, {len(self.failed)} failed, {self.skipped.total()} skipped")
