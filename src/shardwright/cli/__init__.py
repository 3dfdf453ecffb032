"""The command line. A verb imports what it needs when it runs, so that `--help` stays quick."""

import typer

from shardwright.cli.plan import plan
from shardwright.cli.terminal import explained
from shardwright.cli.verify import verify

app = typer.Typer(
    help="Split a model over devices, predict what that costs, and prove that it trains like the unsplit model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for verb in (plan, verify):
    app.command()(explained(verb))


def main() -> None:
    app(prog_name="shardwright")
