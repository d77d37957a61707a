import pytest


@pytest.fixture
def load(cli, tmp_path):
    def run(text, *flags, name="rows.txt", code=0):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("import", "box/t", name, *flags, code=code)

    return run
