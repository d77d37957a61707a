"""Compares words by the embeddings that load_embeddings.py has put on the daemon.

python examples/look_up_words.py king queen banana
"""

from __future__ import annotations

import sys

import numpy as np

import tensoryard


def main(words: list[str]) -> None:
    with tensoryard.connect() as yard:
        table = yard.container("minilm").table("words")
        with yard.batch() as batch:
            known = batch.contains(table, words)
            found = batch.find(table, words)
    if not known.result().all():
        sys.exit(f"not in the vocabulary: {', '.join(np.array(words)[~known.result()])}")
    rows = found.result()
    directions = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    for word, row, similarity in zip(words, rows, directions @ directions[0], strict=True):
        print(f"{word:12} cosine with {words[0]}: {similarity:.2f}  row starts {row[:3].tolist()}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["king", "queen", "banana"])
