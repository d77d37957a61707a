"""Files from torch.save, converted with the line that `tensoryard import` gives."""

import contextlib

import numpy
import pytest
import torch

ROWS = torch.tensor([[0.5, 0.25], [1.5, 2.5]], requires_grad=True)


@pytest.mark.parametrize(
    ("saved", "flags", "keys"),
    [
        (ROWS, [], [0, 1]),
        ({"ids": ["a", "b"], "embeddings": ROWS.bfloat16()}, [], ["a", "b"]),
        ({"model": {"emb.weight": ROWS}, "epoch": 3}, ["--tensor=model.emb.weight"], [0, 1]),
    ],
)
def test_the_line_that_converts_a_pickle_works(cli, box, tmp_path, saved, flags, keys):
    torch.save(saved, tmp_path / "rows.pt")
    line = cli("import", "box/t", "rows.pt", code=1).stderr.partition("in Python with: ")[2]
    with contextlib.chdir(tmp_path):
        exec(line, {"numpy": numpy, "torch": torch})
    cli("import", "box/t", "rows.npz", *flags)
    assert box.table("t").find(keys).tolist() == ROWS.tolist()
