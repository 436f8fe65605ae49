"""Find the sentences that are nearest in meaning to a query, with MiniLM's ONNX file."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import opreg

FILES = ["onnx/model.onnx", "tokenizer.json"]
BATCH, MAX_TOKENS = 32, 256
SENTENCES = [
    "The kettle has boiled, so the tea will be ready soon.",
    "A kitten fell asleep on the warm windowsill.",
    "Interest rates rose for the third month running.",
    "The compiler keeps the inner loop in vector registers.",
    "Heavy snow closed the mountain pass overnight.",
]


def embeddings(model, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """The mean over each sentence's tokens, of unit length."""
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([(each.ids, each.attention_mask) for each in encoded]).swapaxes(0, 1)
    tokens, *_ = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    sums = (tokens.numpy() * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(
    query: str,
    file: Annotated[Path | None, typer.Argument(help="A sentence a line, in UTF-8.")] = None,
    model: Annotated[
        str, typer.Option(help="A folder, or a name on the Hugging Face hub.")
    ] = "Xenova/all-MiniLM-L6-v2",
    backend: str = "auto",
) -> None:
    """Print the three sentences of FILE that best match QUERY."""
    try:
        lines = file.read_text("utf-8-sig").splitlines() if file else SENTENCES
        folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES)
        encoder = opreg.load(Path(folder, FILES[0]), backend=backend)
        tokenizer = Tokenizer.from_buffer(Path(folder, FILES[1]).read_bytes())
    except (opreg.OpregError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    texts = [query, *sorted(filter(str.strip, lines), key=len)]  # so that a batch pads little
    batches = (texts[at : at + BATCH] for at in range(0, len(texts), BATCH))
    vectors = np.concatenate([embeddings(encoder, tokenizer, batch) for batch in batches])
    for score, text in sorted(zip(vectors[1:] @ vectors[0], texts[1:], strict=True))[:-4:-1]:
        print(f"{score:5.2f}  {text}")


if __name__ == "__main__":
    typer.run(main)
