"""What the user reads while training runs. Each thing is said once."""

from __future__ import annotations

import shlex
import sys
import warnings
from collections.abc import Sequence

from keras_gd7 import keras_internals
from tb_plugin.records import Finding, Record


def printable(text: str) -> str:
    """Layer and column names are the user's text, and must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def say(*lines: str) -> None:
    """Prints on lines of its own, below a progress bar that may be half drawn."""
    keras_internals.print_message("\n" + "\n".join(map(printable, lines)))


def describe_finding(finding: Finding) -> str:
    return f"{finding.severity} [{finding.code}] at step {finding.step}: {finding.message} {finding.advice}"


class Announcer:
    def __init__(self) -> None:
        self.silent = False
        self._said: set[object] = set()

    def _is_new(self, key: object) -> bool:
        new = key not in self._said
        self._said.add(key)
        return new and not self.silent

    def warn(self, cause: str, message: str) -> None:
        if self._is_new(cause):
            try:
                warnings.warn(f"keras-gd7: {printable(message)}", stacklevel=2)
            except UserWarning as warning:
                # Warnings that are turned into errors must not stop training either.
                print(warning, file=sys.stderr)

    def findings(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            if finding.severity != "info" and self._is_new((finding.code, finding.severity)):
                say(f"keras-gd7 {describe_finding(finding)}")

    def summary(self, record: Record, log_dir: str) -> None:
        if self.silent:
            return
        open_codes = ", ".join(dict.fromkeys(finding.code for finding in record.findings)) or "none"
        notes = [f"  {describe_finding(finding)}" for finding in record.findings if finding.severity == "info"]
        say(
            f"keras-gd7: optimization is {record.verdict} at step {record.step} (overfitting is not judged).",
            f"  Open findings: {open_codes}.",
            *notes,
            f"  Charts: tensorboard --logdir {shlex.quote(log_dir)}",
        )
