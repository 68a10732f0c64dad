import os

import pytest

from kinoloom.core.files import digest_file
from kinoloom.data.index.clip import Stream
from kinoloom.data.index.streams import inspect, open_stream
from kinoloom.io.media import read_video
from tests.data.formats.files import image
from tests.io.media.clips import numbers


@pytest.mark.parametrize(
    ("stems", "keeps_digest"),
    [
        (["frame1", "frame2", "frame10"], False),
        (["take2_10", "take10_9", "take10_10"], False),
        (["01", "02", "10"], True),
        (["0.25", "0.5", "0.75"], True),
        (["a", "a1", "b"], True),
    ],
)
def test_frames_follow_their_numbers_and_only_a_reordered_folder_is_encoded_again(root, stems, keeps_digest):
    paths = [image(root / f"{stem}.png", number=number) for number, stem in enumerate(stems)]
    stream = inspect(Stream(str(root)))
    os.utime(paths[0], (0, 0))
    assert numbers(read_video(open_stream(stream))) == [0, 1, 2]
    assert (stream.digest == digest_file(root)) == keeps_digest
