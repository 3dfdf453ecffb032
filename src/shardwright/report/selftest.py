"""The outcome of `selftest`, as plain text that can be pasted into a bug report."""

from collections.abc import Iterator, Sequence

from shardwright.core.names import size_text
from shardwright.core.selftest import OURS, PLAIN, Comparison, Failure, Machine, Selftest, Timing
from shardwright.report.text import counted, duration, printable


def render_selftest(result: Selftest) -> str:
    sections = _machine(result.machine), _gradients(result), _timings(result), _verdict(result)
    return "\n\n".join(filter(None, ("\n".join(map(printable, lines)) for lines in sections)))


def _machine(machine: Machine) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in machine.software.items())
    if not machine.cards:
        yield "torch sees no GPU. Everything ran on the CPU at small sizes, which proves nothing about CUDA or NCCL."
        return
    kinds = " + ".join(f"{machine.cards.count(card)} x {card}" for card in dict.fromkeys(machine.cards))
    yield f"{kinds}, {size_text(machine.card_bytes)}"
    if "NCCL" not in machine.software:
        yield "This torch has no NCCL, so only gloo was checked."


def _gradients(result: Selftest) -> Iterator[str]:
    if result.gradients:
        yield "Loss and gradients beside the plain model's, on unpadded and padded rows (largest error, measured):"
        yield from _columns([[name, _comparison(found)] for name, found in result.gradients.items()])


def _comparison(found: Comparison | Failure) -> str:
    if isinstance(found, Failure):
        return f"FAILED  {found.cause}"
    if found.passed:
        return f"ok      {found.error:.1e} over {found.backend}"
    if found.backend != found.wanted_backend:
        return f"FAILED  {found.error:.1e}, but over {found.backend}, not {found.wanted_backend}"
    return f"FAILED  {found.error:.1e} over {found.backend} in {found.where} (tolerance {found.tolerance:.0e})"


def _timings(result: Selftest) -> Iterator[str]:
    if not result.timings:
        return
    yield "Speed of whole AdamW steps in bf16 autocast, on one device,"
    yield f"for {result.timed_model}:"
    rows = [["", "", "step", "peak memory", "loss", "gradient norm"]]
    for name, found in result.timings.items():
        rows += [[name, f"FAILED  {found.cause}"]] if isinstance(found, Failure) else _timing(name, found)
    yield from _columns(rows)
    for ours, plain in (OURS, PLAIN), (f"{OURS}, compiled", f"{PLAIN}, compiled"):
        own, other = result.timings.get(ours), result.timings.get(plain)
        if isinstance(own, Timing) and isinstance(other, Timing):
            share = own.peak_bytes and other.peak_bytes and own.peak_bytes / other.peak_bytes
            memory = f" and {share:.2f} of its memory" if share else ""
            yield f"Measured: {ours} takes {own.step_s / other.step_s:.2f} of the time of {plain}{memory}."


def _timing(name: str, found: Timing) -> list[list[str]]:
    peak = size_text(found.peak_bytes) if found.peak_bytes else "-"
    measured = [name, "measured", duration(found.step_s), peak, f"{found.loss:.4f}", f"{found.gradient_norm:.4f}"]
    if not (found.predicted_step_s and found.predicted_peak_bytes):
        return [measured]
    step = duration(found.predicted_step_s) + _off_by(found.predicted_step_s, found.step_s)
    peak = size_text(found.predicted_peak_bytes) + _off_by(found.predicted_peak_bytes, found.peak_bytes)
    return [measured, ["", "predicted", step, peak, ""]]


def _off_by(predicted: float, measured: float | None) -> str:
    return f" ({predicted / measured - 1:+.0%})" if measured else ""


def _verdict(result: Selftest) -> Iterator[str]:
    failed = result.failed
    wrong = [name for name in failed if name in result.timings]
    unfinished = [name for name, found in result.timings.items() if isinstance(found, Failure)]
    yield f"It took {result.elapsed_s:.0f} s."
    if unfinished:
        yield f"Did not finish the speed benchmark: {'; '.join(unfinished)}."
    checks, where = counted(len(result.gradients), "gradient check"), "GPU" if result.machine.cards else "CPU"
    if wrong:
        yield f"FAILED: in the speed benchmark, the loss or gradient norm is not the plain model's: {'; '.join(wrong)}."
    if len(failed) > len(wrong):
        yield f"FAILED: {len(failed) - len(wrong)} of {checks} on the {where}."
    if not failed:
        yield f"PASSED: {checks} on the {where}." if result.gradients else "No gradient check was selected."


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligns the rows' cells. A row's last cell may have any length."""
    padded = range(max(map(len, rows)) - 1)
    widths = [max(len(row[column]) for row in rows if column < len(row) - 1) for column in padded]
    for *cells, last in rows:
        yield "  ".join(["", *map(str.ljust, cells, widths), last]).rstrip()
