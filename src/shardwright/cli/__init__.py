"""The command line. A verb imports what it needs when it runs, so that `--help` stays quick."""

import gc
from typing import Annotated

import typer

from shardwright.cli.calibrate import calibrate
from shardwright.cli.check import check
from shardwright.cli.convert import convert
from shardwright.cli.export import export
from shardwright.cli.inspect import inspect
from shardwright.cli.plan import plan
from shardwright.cli.selftest import selftest
from shardwright.cli.shard import shard
from shardwright.cli.show import show
from shardwright.cli.terminal import explained
from shardwright.cli.verify import verify
from shardwright.core.installed_version import installed_version

app = typer.Typer(
    help="Split a model over devices, predict what that costs, and prove that it trains like the unsplit model.",
    epilog="""Start with:

\b
  shardwright plan gpt2 --devices 2xcpu -o plan.json
  shardwright verify gpt2 --plan plan.json""",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for verb in (inspect, check, shard, plan, show, verify, calibrate, selftest, export, convert):
    app.command(short_help=(verb.__doc__ or "").partition("\n")[0])(explained(verb))  # or it is cut off


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardwright {installed_version('shardwright')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    """Importing torch makes a million objects that live on. Collecting among them would take seconds, at exit too."""
    gc.set_threshold(200_000)
    try:
        app(prog_name="shardwright")
    finally:
        gc.freeze()
