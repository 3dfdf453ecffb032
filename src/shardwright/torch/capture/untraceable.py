"""The error with which a trace gives up on a piece of the user's code."""

import traceback

from torch import fx

from shardwright.core.errors import CaptureError
from shardwright.torch.guards import Line
from shardwright.torch.program import facts
from shardwright.torch.source_lines import find_line, source_line


class UntraceableError(CaptureError):
    """Code that cannot be traced, or would be traced wrongly. Capture tries again, with the call around it opaque.

    That call is found in the traceback or, if the error is noticed only after the pass, by its `line`.
    """

    def __init__(self, what: str, line: Line | None) -> None:
        self.what, self.line = what, line
        self.reason = f"{source_line(line) if line else 'it'} {what}"
        super().__init__(f"Cannot capture the model: {self.reason}.")

    @classmethod
    def at(cls, node: fx.Node, what: str) -> "UntraceableError":
        return cls(what, find_line([facts(node).stack_trace]))

    @classmethod
    def here(cls, what: str) -> "UntraceableError":
        """For the user's code that is running now."""
        return cls(what, find_line(traceback.format_stack()))
