"""The options and arguments that the subcommands share."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

import opreg
from opreg.cli.arguments import (
    load_member,
    load_module,
)
from opreg.registry import default_registry


class _Session:
    """The registry that the commands work on."""

    registry: opreg.Registry = default_registry


session = _Session()


def _load_registry(target: str | None) -> None:
    session.registry = load_member(target, "registry") if target else default_registry


def _load_configs(paths: list[Path] | None) -> None:
    for path in paths or ():
        session.registry.load_config(path)


def _load_modules(names: list[str] | None) -> None:
    for name in names or ():
        load_module(name)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"opreg {version('opreg')}")
        raise typer.Exit


Config = Annotated[
    list[Path] | None,
    typer.Option(
        "--config", metavar="FILE", callback=_load_configs, help="A file to lay over registry.yaml."
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="FILE.py|MODULE",
        callback=_load_modules,
        help="A file or module with your kernels.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Backend = Annotated[str | None, typer.Option(help="Only this backend.")]
KernelName = Annotated[str | None, typer.Option(help="Only the kernel of this name.")]
Model = Annotated[
    str, typer.Argument(help="A model's file, or FILE.py:NAME of a function or a torch module.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(help="Each a .npy, a .npz, or sizes such as 1x3x224x224; NAME= may come first."),
]
Words = Annotated[
    list[str],
    typer.Argument(
        metavar="ARGUMENTS",
        help="Inputs such as 1x64x56x56, 64x64x3x3:const, 8x8:float16, 1x9x4x4:nChw16c or none; "
        "then attributes such as paddings=1 or strides=2,1.",
    ),
]


def common(
    config: Config = None,
    imports: Imports = None,
    registry: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME",
            callback=_load_registry,
            is_eager=True,
            help="A private registry, in place of the default one.",
        ),
    ] = None,
    _: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """See, check, time and tune the kernels of the operator registry."""
