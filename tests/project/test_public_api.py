"""Holds the protos, flags, ops and Python signatures to tests/public_api.txt."""

import shutil

import pytest

from tests.support.public_names import check_public_names
from tools import public_api
from tools.daemon import ROOT


def test_nothing_public_has_changed():
    check_public_names(public_api.present(), of_frameworks=False)


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("fixed64 scope = 4;", "fixed64 scope = 4; bool more = 14;", False),
        ("fixed64 scope = 4;", "", True),
        ("fixed64 scope = 4;", "fixed64 scope = 14;", True),
        ("fixed64 scope = 4;", "fixed64 owner = 4;", True),
        ("fixed64 scope = 4;", "uint64 scope = 4;", True),
        ("fixed64 scope = 4;", "repeated fixed64 scope = 4;", True),
        ("fixed64 scope = 4;", "oneof some { fixed64 scope = 4; }", True),
        ("ATTACHED = 2;", "ATTACHED = 3;", True),
        ("(stream OpenScopeResponse)", "(OpenScopeResponse)", True),
        ("rpc ListOps(", "rpc GetOps(", True),
        ("option java_multiple_files = true;", "", True),
    ],
)
def test_a_breaking_change_of_the_protos_is_told_from_an_addition(tmp_path, old, new, is_break):
    protos = shutil.copytree(ROOT / "protos", tmp_path / "protos")
    for path in (protos / "tensoryard/v1").iterdir():
        path.write_text(path.read_text().replace(old, new))
    before, after = dict(public_api.proto_entries()), dict(public_api.proto_entries(protos))
    assert before != after
    assert bool(public_api.breaks(before, after)) == is_break


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda keys, default=None, fill=0, *, order="C", timeout=1: None, False),
        (lambda keys=(), default=None, *, timeout=1: None, False),
        (lambda keys, fill=0, default=None, *, timeout=1: None, True),
        (lambda keys, default=None, *, order, timeout=1: None, True),
        (lambda keys, default=None, *, timeout=2: None, True),
        (lambda ids, default=None, *, timeout=1: None, True),
    ],
)
def test_a_breaking_change_of_a_signature_is_told_from_an_addition(changed, is_break):
    before, after = (
        {"find": public_api.parameters(function)}
        for function in (lambda keys, default=None, *, timeout=1: None, changed)
    )
    assert bool(public_api.breaks(before, after)) == is_break
