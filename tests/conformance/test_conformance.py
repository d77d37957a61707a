import pytest

from tests.conformance.cases import CASE_FILES, check_replay


@pytest.mark.parametrize("cases", CASE_FILES, ids=lambda path: path.stem)
def test_the_daemon_gives_what_tensorflow_gave(yard, cases):
    check_replay(cases, "--backend", "tensoryard", "--address", yard.address)
