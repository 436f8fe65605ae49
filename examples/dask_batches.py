"""Run a model over the rows of a large array, on the workers of a Dask cluster."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from dask.distributed import Client, LocalCluster

import opreg


def predict(batch: np.ndarray, model) -> np.ndarray:
    return model(batch)[0].numpy()


def predict_all(client: Client, model, rows: np.ndarray, batch: int) -> np.ndarray:
    """Each worker gets the model once, with its weights, and keeps what it has planned for it."""
    [shared] = client.scatter([model], broadcast=True, hash=False)
    batches = [np.asarray(rows[at : at + batch]) for at in range(0, len(rows), batch)]
    futures = client.map(predict, client.scatter(batches, hash=False), model=shared)
    return np.concatenate(client.gather(futures))


def main(
    model: Path,
    inputs: Annotated[Path, typer.Argument(help="A .npy, with an input in each row.")],
    outputs: Annotated[Path, typer.Argument(help="The .npy to write.")],
    batch: Annotated[int, typer.Option(min=1)] = 32,
    workers: Annotated[int, typer.Option(min=1, help="Of the local cluster.")] = 2,
    scheduler: Annotated[str | None, typer.Option(help="The address of your own.")] = None,
    backend: str = "auto",
) -> None:
    """Write MODEL's first output for each row of INPUTS."""
    try:
        loaded, rows = opreg.load(model, backend=backend), np.load(inputs, mmap_mode="r")
        cluster = scheduler or LocalCluster(
            n_workers=workers, threads_per_worker=1, dashboard_address=None
        )
        with Client(cluster) as client:
            np.save(outputs, results := predict_all(client, loaded, rows, batch))
    except (opreg.OpregError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"Wrote {results.dtype}{list(results.shape)} to {outputs}")


if __name__ == "__main__":
    typer.run(main)
