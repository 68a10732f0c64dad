"""Files and names that must behave alike on every system."""

import threading

import pytest

from kinoloom.core.files import digest, digest_file, entries_of, legal_name, write_text


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("狗 (take 2).mp4", "狗 (take 2).mp4"),
        ('a:b/c\\d*e?"f"<g>|h\n', "a_b_c_d_e__f__g__h_"),
        ("the end.", "the end_"),
        ("Aux", "_Aux"),
        ("com1.tar.gz", "_com1.tar.gz"),
        ("console.mp4", "console.mp4"),
    ],
)
def test_a_name_changes_only_where_windows_would_refuse_it(tmp_path, text, name):
    (tmp_path / legal_name(text)).touch()
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_folder_has_one_order_and_one_hash(tmp_path):
    names = ["README.md", "_b", "config.json"]
    for name in names:
        write_text(tmp_path / name, name)
    assert [path.name for path in entries_of(tmp_path)] == names
    assert digest_file(tmp_path) == digest([digest_file(tmp_path / name) for name in names])


def test_text_is_utf8_with_line_feeds(tmp_path):
    write_text(tmp_path / "a.txt", "é\n")
    assert (tmp_path / "a.txt").read_bytes() == b"\xc3\xa9\n"


def test_a_file_that_another_reader_holds_for_a_moment_is_replaced(tmp_path):
    write_text(path := tmp_path / "report.html", "old")
    with path.open() as held:
        (letting_go := threading.Timer(0.1, held.close)).start()
        write_text(path, "new")
        letting_go.join()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]
