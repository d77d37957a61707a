"""Examples that need grpcurl, a model from the hub, or the benchmark's peers."""

import re
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from examples import bin_features
from examples.load_embeddings import MODEL, read_model
from tests.support.arrays import bits
from tests.support.doc_examples import pages_with_blocks, run_page
from tools import loopback_only
from tools.daemon import ROOT, clean_environment


@pytest.mark.parametrize("page", pages_with_blocks(downloads=True), ids=lambda page: page.name)
def test_examples_give_what_they_show(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("loader", ["example", "command line"])
def test_another_process_gets_the_models_rows_bit_for_bit(yard, cli, loader):
    if loader == "example":
        environment = clean_environment() | {"TENSORYARD_ADDRESS": yard.address}
        subprocess.run(
            [sys.executable, ROOT / "examples/load_embeddings.py"], env=environment, check=True
        )
    else:
        weights, vocabulary = (
            hf_hub_download(MODEL, f) for f in ("model.safetensors", "vocab.txt")
        )
        cli(
            "import",
            "minilm/words",
            weights,
            "--keys",
            vocabulary,
            "--tensor",
            "embeddings.word_embeddings.weight",
        )
    words, matrix = read_model()
    table = yard.container("minilm").table("words")
    assert len(table) == len(words) == 30522
    for start in range(0, len(words), 500):
        assert bits(table.find(words[start : start + 500])) == bits(matrix[start : start + 500])


@pytest.mark.parametrize(
    ("part", "row"),
    [
        ("tables", "| Python | Look up, width 512 |"),
        ("transports", "| Python | 1,024 |"),
        ("growth", "| 200,000 |"),
        ("interference", "| All three |"),
        ("durability", "| `sync` over Redis"),
        ("staging", "| 256 |"),
        ("transactions", "| `sync` |"),
        ("quantiles", "| tensoryard, weighted |"),
        ("datasets", "| 256 KiB batches |"),
        ("files", "| 64 columns |"),
        ("tensorflow", "| Eager | 1,024 |"),
        ("training", "| Row-wise Adagrad |"),
        ("pytorch", "| tensoryard, `journal` |"),
        ("rl", "| Read into new arrays |"),
        ("cluster", "| A new standby |"),
    ],
)
def test_the_benchmark_checks_every_store_and_writes_the_docs(part, row, tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/benchmarks.md"):
        (tmp_path / name).write_text(re.sub(r"(?m)^\|.*\n", "", (ROOT / name).read_text()))
    flags = "--rows=20000", "--rounds=1", f"--only={part}", f"--write-to={tmp_path}"
    command = loopback_only.command("benchmarks.run", *flags)
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    page = (tmp_path / "docs/benchmarks.md").read_text()
    assert row in page
    assert set(re.findall(r"(?m)^\|.*", result.stdout)) <= {
        *page.splitlines(),
        *(tmp_path / "README.md").read_text().splitlines(),
    }
    assert (tmp_path / "docs/speed.png").exists() == (part == "tables")


def test_nothing_public_has_changed_in_the_modules_for_tensorflow_and_pytorch():
    check = "from tests.support.public_names import check_public_names\n"
    check += "from tools import public_api\n"
    check += "check_public_names(public_api.present_with_frameworks(), True)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_the_binning_example_finds_numpys_boundaries_and_plots_them(yard, tmp_path):
    environment = clean_environment() | {"TENSORYARD_ADDRESS": yard.address}
    command = [sys.executable, ROOT / "examples/bin_features.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    exact = np.quantile(bin_features.load()[1], np.arange(1, 9) / 8, 0, method="inverted_cdf")
    found = yard.container("binning").quantile_stream("features").boundaries()
    assert [ends.tolist() for ends in found] == [np.unique(ends).tolist() for ends in exact.T]
    red, green, *_ = matplotlib.image.imread(tmp_path / "bins.png").T
    assert (red - green > 0.3).sum() > 1000  # The boundaries' lines.


def test_both_trainers_learn_the_digits(yard):
    environment = clean_environment() | {"TENSORYARD_ADDRESS": yard.address}
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/train_digits.py"], env=environment, text=True
    )
    assert [int(share) >= 85 for share in re.findall(r"(\d+)%", output)] == [True, True]
