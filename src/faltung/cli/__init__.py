"""The `faltung` command."""

import sys

import torch
import typer

from faltung.cli.bench import bench
from faltung.cli.demo import demo
from faltung.cli.info import info
from faltung.errors import ArgumentError

app = typer.Typer(
    help="Fast convolutions for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (bench, demo, info):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="faltung")
    except (ArgumentError, ModuleNotFoundError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"faltung: {error}")
