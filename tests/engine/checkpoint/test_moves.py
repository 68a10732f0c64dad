import pytest

from kinoloom.engine.checkpoint.moves import relocated


@pytest.mark.parametrize("root", ["/gone/walk", "D:\\gone\\walk", "\\\\gone\\share\\walk"])
def test_a_stored_location_follows_its_run(tmp_path, root):
    def stored(*parts):
        return ("/" if root[0] == "/" else "\\").join((root, *parts))

    (tmp_path / "clips").mkdir()
    folder = tmp_path / "runs/b"
    for homes in ([stored("runs", "a")], [stored("runs", "a"), str(folder)]):
        assert relocated(stored("runs", "a", "saved"), homes, folder) == str(folder / "saved")
        assert relocated(stored("clips"), homes, folder) == str(tmp_path / "clips")
        for unchanged in (stored("model"), "E:\\clips", "s3://bucket/clips", "owner/model", "wan"):
            assert relocated(unchanged, homes, folder) == unchanged


def test_what_is_still_in_its_old_place_stays(tmp_path):
    for project in ("original", "copy"):
        (tmp_path / project / "clips").mkdir(parents=True)
    clips = str(tmp_path / "original/clips")
    assert relocated(clips, [str(tmp_path / "original/run")], tmp_path / "copy/run") == clips
