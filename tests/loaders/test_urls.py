from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.source import Source
from kinoloom.loaders.urls import Urls
from tests.data.formats.shards import tars


def test_a_shard_is_named_by_its_sets_root_and_any_other_file_by_its_location(tmp_path):
    listing = tars.cosmos_set(tmp_path, "sets/v0", [["a"]])
    urls = Urls.of([Source(tars.table(listing), tars.scan(listing, tmp_path), Geometry())])
    assert urls(f"{tmp_path.as_posix()}/sets/v0/video/part_000000/000000.tar") == "sets/v0/part_000000/000000.tar"
    assert urls(loose := str(tmp_path / "clips/a.mp4")) == loose
