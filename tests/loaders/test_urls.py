from kinoloom.data.settings import DataSettings
from kinoloom.loaders.urls import Urls
from tests.data.formats.cosmos.sets import write


def test_a_shard_is_named_by_its_sets_root_and_any_other_file_by_its_location(tmp_path):
    listing = {"root": "s3://bucket/sets/v0/", "data_list": ["part_0/000000.tar"]}
    write(tmp_path, {"wdinfo.json": listing, "sets/v0/video/part_0/000000.tar": b""})
    urls = Urls.of(DataSettings.parse({"source": str(tmp_path / "wdinfo.json")}))
    assert urls(f"{tmp_path.as_posix()}/sets/v0/video/part_0/000000.tar") == "sets/v0/part_0/000000.tar"
    assert urls(loose := str(tmp_path / "clips/a.mp4")) == loose
