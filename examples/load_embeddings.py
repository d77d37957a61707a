"""Loads a real model's word embeddings into the table `minilm/words`.

Needs `pip install huggingface_hub safetensors`, and downloads 90 MB once. Then run
look_up_words.py, from any process.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy.typing as npt
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tensoryard

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def read_model() -> tuple[list[str], npt.NDArray[Any]]:
    """The vocabulary, and the matrix that has a row for each of its words."""
    vocabulary = Path(hf_hub_download(MODEL, "vocab.txt")).read_text(encoding="utf-8")
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), framework="numpy") as weights:
        matrix = weights.get_tensor("embeddings.word_embeddings.weight")
    return vocabulary.removesuffix("\n").split("\n"), matrix


def main() -> None:
    words, matrix = read_model()
    with tensoryard.connect() as yard:
        table = yard.container("minilm").table(
            "words", key_dtype="string", value_dtype=matrix.dtype, value_shape=matrix.shape[1:]
        )
        table.replace(words, matrix)
        print(f"loaded {len(table)} rows into {table!r}")


if __name__ == "__main__":
    main()
