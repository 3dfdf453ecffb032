"""Renders the result of `check` for the terminal."""

from collections import Counter

from rich.text import Text

from shardwright.core.check_findings import Check, Traffic
from shardwright.core.names import size_text
from shardwright.report.text import counted, plain

SHOWN_PER_CODE = 40


def render_check(check: Check, derived: int | None = None) -> Text:
    """`derived` is the number of rules, if they are our own."""
    lines = []
    shown: Counter[str] = Counter()
    for finding in check.findings:
        shown[finding.code] += 1
        if shown[finding.code] <= SHOWN_PER_CODE:
            extent = f" ({counted(len(finding.tensors), 'tensor')})" if finding.tensors else ""
            style = "bold red" if finding.severity == "error" else "bold yellow"
            heading = plain(f"{finding.severity}: {finding.code}{extent}", style)
            lines += [heading, plain(f"  {finding.message}"), Text()]
    for code, count in shown.items():
        if count > SHOWN_PER_CODE:
            lines.append(plain(f"There are {count - SHOWN_PER_CODE:,} more findings of {code}; --json lists them all."))
    severities = Counter(finding.severity for finding in check.findings)
    counts = f"{counted(severities['error'], 'error')}, {counted(severities['warning'], 'warning')}."
    verdict = counts if check.findings else "No faults."
    mesh = ",".join(f"{axis}={size}" for axis, size in check.mesh.items())
    weights = f"{size_text(check.bytes_per_device)} ({check.bytes_per_device:,} bytes)"
    training = size_text(check.training_bytes_per_device)
    lines += [
        plain(verdict if derived is None else f"Derived {counted(derived, 'rule')}.", "bold"),
        plain(f"Parameters per device on {mesh}: {weights} of {size_text(check.total_bytes)}."),
        plain(f"With gradients and {check.optimizer} state: {training}, before activations."),
    ]
    if check.traffic and check.ok:  # rules with errors cannot run, and would only look cheap
        lines.append(plain(f"Predicted traffic: {_traffic(check.traffic)}."))
    if check.derived_traffic and check.ok and derived is None:
        lines.append(plain(f"With the rules that `shardwright shard` derives: {_traffic(check.derived_traffic)}."))
    return Text("\n").join(lines)


def _traffic(traffic: Traffic) -> str:
    collectives = ", ".join(counted(count, kind) for kind, count in traffic.collectives.items())
    return f"{size_text(traffic.bytes_per_device)} a device and step, in {collectives}" if collectives else "none"
