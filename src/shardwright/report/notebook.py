"""The `Plan` that users get, which also draws itself in a notebook."""

from shardwright.core import plan


class Plan(plan.Plan):
    """How to split one model over one cluster, and what that is predicted to cost."""

    def _repr_html_(self) -> str:
        from shardwright.report.html_page import render_fragment  # slow to import

        return render_fragment(self)
