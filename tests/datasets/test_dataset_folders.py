"""A token's datasets read only the folders that it is granted."""

import pytest

import tensoryard
from tensoryard import data
from tests.support.credentials import token_of, write_tokens
from tests.support.daemons import run_server
from tests.support.direct_client import connect_to_one
from tools.cluster import Cluster
from tools.daemon import Daemon

RIGHTS = {
    "root": "admin:*",
    "ads": "admin:ads files:ads files:./shared/public/",
    "search": "admin:search read:ads files:search/* files:c\\043\\040code",
    "none": "admin:none",
}
FILES = [
    "ads/a",
    "ads/deep/a",
    "ads-secret/a",
    "search/a",
    "shared/public/a",
    "shared/a",
    "c# code/a",
]
Denied = tensoryard.PermissionDeniedError


@pytest.fixture(scope="module", params=["one daemon", "a cluster"])
def doors(request, tmp_path_factory):
    """Gives a way to connect with a token's name, and a way to restart what holds the data."""
    folder = tmp_path_factory.mktemp("folders")
    for name in FILES:
        (folder / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "root" / name).write_text(name)
    (folder / "root/ads/deep/rows.jsonl").write_text('{"x": 1}')
    (folder / "root/ads/link").symlink_to("../search/a")
    (folder / "token").write_text(token_of("root"))
    flags = write_tokens(folder / "tokens", **RIGHTS), f"--dataset-root={folder}/root"
    if request.param == "one daemon":
        with Daemon(*flags) as daemon:
            yield (
                lambda name: tensoryard.connect(daemon.address, token=token_of(name)),
                daemon.restart,
            )
        return
    with Cluster("", *flags, f"--peer-token-file={folder}/token") as cluster:
        cluster.client_flags = ["--token", token_of("root")]
        cluster.add("a")
        cluster.wait_until_whole()
        standby = cluster.add("a")
        cluster.wait_until_whole()
        # Through a standby, which forwards all, and then takes over.
        yield (
            lambda name: connect_to_one(standby.address, token=token_of(name)),
            cluster.daemons[0].restart,
        )


def lines(yard, container, path):
    return list(yard.container(container).dataset("", data.from_text_lines(path)))


def test_a_token_reads_its_own_folders_and_no_other(doors):
    connect, _ = doors
    ads = connect("ads")
    for path in ("ads/a", "ads/deep/a", "shared/public/a"):
        assert lines(ads, "ads", path) == [path.encode()]
    outside = "search/a", "ads-secret/a", "shared/a", "ads/../search/a", "ads/link", "search/absent"
    for path in outside:
        with pytest.raises(Denied, match=r"outside the folders.*files:ads files:shared/public"):
            lines(ads, "ads", path)
    with pytest.raises(Denied, match="files:FOLDER"):
        lines(connect("none"), "none", "ads/a")
    assert list(connect("none").container("none").dataset("", data.range(2))) == [0, 1]
    assert lines(connect("search"), "search", "c# code/a") == [b"c# code/a"]
    assert lines(connect("root"), "ads", "search/a") == [b"search/a"]


def test_a_glob_finds_files_only_in_the_granted_folders(doors):
    connect, _ = doors
    ads = connect("ads").container("ads")
    for pattern in (
        "*/a",
        "search/*",
        "search/absent*",
        "ads/../s*/a",
        "ads/*/../../search/*",
        "ads/l*",
        "/*",
        "",
    ):
        with pytest.raises(Denied):
            ads.dataset("", data.from_json_lines(pattern))
    assert list(ads.dataset("", data.from_json_lines("ads/**/*.jsonl"))) == [{"x": 1}]


def test_a_restore_gives_a_dataset_no_folder_that_the_restorer_lacks(doors, tmp_path):
    connect, _ = doors
    ads, search = connect("ads").container("ads"), connect("search")
    ads.reset()
    ads.dataset("own", data.from_text_lines("ads/a"))
    ads.dataset("numbers", data.range(2))
    # Its owner has shared this dataset, but not the folder.
    assert list(search.container("ads").dataset("own")) == [b"ads/a"]
    search.container("ads").backup(tmp_path / "backup")
    search.container("search").restore(tmp_path / "backup")
    assert list(search.container("search").dataset("numbers")) == [0, 1]
    with pytest.raises(Denied):
        list(search.container("search").dataset("own"))
    ads.restore(tmp_path / "backup")
    assert list(ads.dataset("own")) == [b"ads/a"]


def test_the_folders_of_a_dataset_are_stored_with_it(doors):
    connect, restart = doors
    # A path that a function computes is checked only when it is read.
    lines = data.from_tensors("search/a").flat_map(data.from_text_lines)
    dataset = connect("ads").container("ads").dataset("foreign", lines)
    restart()
    with pytest.raises(Denied, match="outside the folders"):
        list(dataset)


@pytest.mark.parametrize("right", ["files:", "files:/etc", "files:../up", "files:ads*"])
def test_a_folder_that_is_no_relative_path_stops_the_start(right, tmp_path):
    tokens = write_tokens(tmp_path / "tokens", ads=f"write:ads {right}")
    result = run_server(tokens, f"--data-dir={tmp_path}/data", "--listen=127.0.0.1:0", "--http=off")
    assert "line 1: field 4: files: takes a folder relative to --dataset-root" in result.stderr


def test_a_comment_sign_does_not_cut_a_folder_short(tmp_path):
    tokens = write_tokens(tmp_path / "tokens", ads="write:ads files:c#")
    result = run_server(tokens, f"--data-dir={tmp_path}/data", "--listen=127.0.0.1:0", "--http=off")
    assert "line 1: put a space before a comment" in result.stderr
