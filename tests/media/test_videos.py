import base64
from io import BytesIO
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from flashover.media import videos
from flashover.media.process import decode
from flashover.wire.media import Decode, Sizes
from tests.pictures import filmed, noise, saved

SIZES = Sizes(32, (1024, 4096 * 1024), (4096, 25_165_824))


def counting(count, size=(96, 64)):
    """Each frame's grey says which it is."""
    return [Image.new("RGB", size, (6 * number,) * 3) for number in range(count)]


def seen(data, sizes=SIZES):
    answer, pixels = decode(Decode("video", False, sizes), data)
    if not pixels:
        return answer.reason
    return answer, np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, 32 * answer.rows, 32 * answer.columns, 3)


@pytest.mark.parametrize(
    "format, codec", [("mp4", "libx264"), ("webm", "libvpx"), ("matroska", "libx264"), ("avi", "mpeg4")]
)
def test_two_frames_a_second_are_taken_and_an_odd_last_one_repeats(format, codec):
    answer, frames = seen(filmed(counting(37), 10, format, codec))
    assert [round(frame.mean() / 6) for frame in frames] == [0, 6, 12, 18, 24, 30, 36, 36]
    assert answer.seconds == pytest.approx([0.3, 1.5, 2.7, 3.6]) and answer.spans == [4]


@pytest.mark.parametrize("count, taken", [(1, [0, 0]), (3, [0, 1, 2, 2]), (10, [0, 3, 6, 9])])
def test_a_short_video_gives_four_frames_if_it_has_them(count, taken):
    assert [round(frame.mean() / 6) for frame in seen(filmed(counting(count)))[1]] == taken


def test_frames_share_the_pixels_and_no_picture_is_larger_than_an_image():
    answer, _ = seen(filmed(counting(40, (320, 160)), 4), Sizes(32, (1024, 30 * 1024), (4096, 170 * 1024)))
    assert (answer.rows, answer.columns, answer.spans) == (2, 4, [3, 3, 3, 1])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_phone_s_video_is_set_upright(rotation, mirrored):
    frame = noise(96, 64)
    _, frames = seen(filmed([frame] * 2, 10, "mov", "png", "rgb24", rotation, mirrored))
    assert np.array_equal(frames[0], np.asarray(frame.rotate(rotation, expand=True))[:, :: -1 if mirrored else 1])


def test_what_is_transparent_is_white():
    assert (seen(filmed([Image.new("RGBA", (32, 32))] * 2, 10, "mov", "png", "rgba"))[1] == 255).all()


@pytest.mark.parametrize("content", [b"", b"damaged"])
def test_a_packet_that_gives_no_frame_is_passed_over(content):
    """Theora, for one, writes an empty packet for a frame that is like the last."""
    with av.open(BytesIO(filmed(counting(20), 10, "mov", "png", "rgb24"))) as whole:
        packets = [each for each in whole.demux(video=0) if each.size]
        packets.insert(5, av.Packet(content))
        container = SimpleNamespace(streams=whole.streams, demux=lambda stream: packets)
        assert [round(frame.to_ndarray().mean() / 6) for frame in videos._decoded(container)] == list(range(20))


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.ts").write_bytes(filmed(counting(4), format="mpegts"))
    for playlist in "ffconcat version 1.0\nfile own.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nown.ts\n":
        assert "not a whole MP4" in seen(playlist.encode())


def test_too_many_frames_are_refused_before_any_is_decoded(monkeypatch):
    monkeypatch.setattr(videos, "VIDEO_FRAMES", 9)
    monkeypatch.delattr(videos, "_frames")
    assert seen(filmed(counting(10))) == "it has more than 9 frames"


def test_a_video_that_is_cut_off_says_so():
    assert "not a whole MP4" in seen(filmed(counting(10))[:900])


def test_a_list_of_frames_keeps_its_order_and_its_limits(monkeypatch):
    def listed(*files):
        return decode(Decode("video", True, SIZES), b",".join(map(base64.b64encode, files)))

    answer, (pixels,) = listed(*map(saved, counting(3) + counting(1, (50, 50))))
    assert (answer.rows, answer.columns, list(pixels[:: 96 * 64 * 3])) == (2, 3, [0, 6, 12, 0])
    assert "200 times" in listed(saved(noise(32, 32)), saved(noise(402, 2)))[0].reason
    monkeypatch.setattr(videos, "VIDEO_FRAMES", 2)
    assert "more than 2 frames" in listed(*map(saved, counting(3)))[0].reason
