import chardet
import pytest

from kinoloom.core.errors import UnusableError
from kinoloom.io.text import decoding, read_text

WESTERN = [
    *("café", "déjà vu", "é", "über", "Straße", "señor", "ação", "20°C", "£5", "3×3 grid", "wait…", "“open”"),
    *(
        "the dog’s ball",
        "1girl, pokémon",
        "Ångström",
        "Ubuntu «Edgy Eft»",
        "a café in São Paulo, the dog’s “ball” — déjà vu",
    ),
]
EASTERN = [
    ("1girl\uff0cred dress\uff0cwalking", "gbk"),
    ("a sign that says “open”, the dog’s ball", "gbk"),
    ("一只狗在草地上奔跑", "gbk"),
    ("ダンス, 1girl, solo", "cp932"),
    ("犬が走る", "cp932"),
    ("춤추는 소녀", "cp949"),
    ("一隻狗在草地上奔跑", "cp950"),
]


@pytest.mark.parametrize(("text", "encoding"), [*EASTERN, *((each, "cp1252") for each in WESTERN)])
def test_a_short_caption_is_read_in_its_code_page_and_listed(text, encoding):
    with decoding(None) as found:
        assert read_text(text.encode(encoding), "a.txt") == text
    assert [(each.name, each.excerpt) for each in found] == [("a.txt", text)]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("a café at night".encode("utf-16-le"), "a café at night"),
        ("a dog runs".encode("utf-16-be"), "a dog runs"),
        (b"a dog runs over the hills\0\0", "a dog runs over the hills"),
        ("a café by the hills\0".encode("cp1252"), "a café by the hills"),
        ("犬が走る\n".encode() + "a naïve cat".encode("cp1252"), "犬が走る\na naïve cat"),
        ("café\r\n\x1a".encode("cp1252"), "café\n"),
        (b"\xef\xbb\xbfone\n" + "café".encode("cp1252"), "one\ncafé"),
    ],
)
def test_what_the_first_release_read_rightly_is_read_the_same(data, text):
    assert read_text(data) == text


def test_one_line_of_a_long_file_is_enough():
    text = "a.mp4,a dog\n" * 30_000 + "b.mp4,一只狗在草地上奔跑"
    assert read_text(text.encode("gbk")) == text


def test_a_named_encoding_is_used_for_all_that_is_not_unicode_and_nothing_is_detected(monkeypatch):
    monkeypatch.delattr(chardet, "detect")
    with decoding("cp1251"):
        assert {read_text("собака".encode(each)) for each in ("cp1251", "utf-8", "utf-16")} == {"собака"}
    with decoding("gbk"), pytest.raises(UnusableError, match=r"a\.txt line 2 is neither Unicode nor gbk"):
        read_text(b"one\ncaf\xe9 au lait", "a.txt")


def test_outside_a_scan_a_warning_shows_the_text(capsys):
    read_text("prompt = '犬が走る'".encode("cp932"), "told.toml")
    assert "told.toml as cp932: \"prompt = '犬が走る'\"" in capsys.readouterr().err


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1", b"\0" * 64, b"\0\0\0\x18ftypmp42\0\0\0\0"])
def test_binary_data_is_not_text(data):
    with pytest.raises(UnusableError, match="binary data"):
        read_text(data)
