"""The subcommand that quantises a model's file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from opreg.cli.model_files import File
from opreg.cli.model_inputs import matched, read_arrays
from opreg.cli.options import Config, Imports, session
from opreg.errors import InvalidArgumentError
from opreg.quantization.ranges import Method
from opreg.quantization.recipe import Mode
from opreg.runtime.model import Model


def quantize(
    file: File,
    save: Annotated[Path, typer.Option(help="A new .onnx file, or a .json for the recipe.")],
    samples: Annotated[
        list[Path] | None, typer.Argument(help="A .npy or a .npz with the inputs of each call.")
    ] = None,
    mode: Annotated[Mode, typer.Option(help="Only static needs samples.")] = "static",
    calibration: Method = "mse",
    symmetric: Annotated[bool, typer.Option(help="Activations have no zero point.")] = False,
    bits: Annotated[int, typer.Option(help="Of the weights, in the mode weights: 8 or 4.")] = 8,
    keep_float: Annotated[list[str] | None, typer.Option(help="A layer's name or kind.")] = None,
    max_error: Annotated[
        float | None, typer.Option(help="Keep layers in float until this is met, as in 0.05.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the report.")] = None,
    config: Config = None,
    imports: Imports = None,
) -> None:
    """Quantise a model, and report what it lost on the samples."""
    save.parent.resolve(strict=True)  # before the long part
    if save.exists():
        raise InvalidArgumentError(f"{save} exists already; remove it or name another")
    if not samples and (plot or max_error is not None):
        raise InvalidArgumentError("--plot and --max-error need samples")
    calls = _Calls(model := session.registry.load(file), samples or ())
    quantized = session.registry.quantize(
        model,
        calls or None,
        mode=mode,
        calibration=calibration,
        symmetric=symmetric,
        bits=bits,
        keep_float=keep_float or (),
    )
    if max_error is not None:
        quantized = quantized.keeping_float(kept := quantized.search(calls, max_error))
        print(f"Kept in float: {', '.join(kept) or 'no further layer'}")
    quantized.save(save)
    if calls:
        print(report := quantized.report(calls))
        if plot:
            report.plot(plot)
    print(f"Saved {save}")


class _Calls:
    """Each file is read when its turn comes."""

    def __init__(self, model: Model, files: Sequence[Path]) -> None:
        self._ports, self._files = model.inputs, files

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (matched(read_arrays(file), self._ports) for file in self._files)
