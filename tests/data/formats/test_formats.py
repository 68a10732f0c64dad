import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kinoloom.data.corpus.accounts import summary
from kinoloom.data.decode import decode
from kinoloom.data.plan.draws import Draws, DrawSettings
from tests.data.formats.files import jsonl, outcomes, video, write
from tests.io.media.clips import numbers


@pytest.fixture
def url(root):
    """Where a server on this machine offers the data set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_manifest_at_a_url_is_trained_on_and_keeps_its_secret(root, url, corpus):
    video(root / "clips/a.mp4")
    jsonl(root / "lists/m.jsonl", {"video": "../clips/a.mp4", "caption": "a"}, {"video": "gone.mp4", "caption": "b"})
    found = corpus(f"{url}/lists/m.jsonl?sig=hush", windows="head", resolution=[144, 64], retries=0)
    [source] = found.sources
    assert outcomes(source) == {"../clips/a.mp4": "a", "gone.mp4": ["missing"]}
    assert numbers(decode(Draws(found, DrawSettings(), 0).at(1, 0).example.targets)[0]) == [0, 1, 2, 3, 4]
    assert "hush" not in summary(source)
    assert not any(b"hush" in file.read_bytes() for file in source.index.path.parent.iterdir())


def test_urls_that_differ_only_in_their_query_are_not_taken_for_one_file(root, url, scan):
    video(root / "get")
    manifest = jsonl(root / "m.jsonl", *({"video": f"{url}/get?id={n}", "caption": "x"} for n in (1, 2)))
    assert outcomes(scan(manifest, retries=0)) == {f"{url}/get": "x", f"{url}/get#2": ["ambiguous URL"]}


def test_shards_and_cosmos_folders_go_to_their_own_readers(root, scan):
    with tarfile.open(root / "0.tar", "w") as tar:
        tar.add(video(root / "set/videos/a.mp4"), "a.mp4")
        tar.add(write(root / "set/metas/a.txt", "found"), "a.txt")
    assert list(outcomes(scan(root / "0.tar")).values()) == ["found"]
    assert outcomes(scan(root / "set")) == {"a.mp4": "found"}
