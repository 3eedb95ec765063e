"""`python -m flashover.media.process` decodes one file after another from its standard input, until that closes."""

import binascii
import os
import resource
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import msgspec

from flashover.media.images import decode_image
from flashover.spec.errors import InvalidRequest
from flashover.wire.media import MEMORY, SECONDS, VIDEO_FRAMES, Decode, Decoded, Unusable, read_frame, write_frames

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_JPEG = b"\xff\xd8\xff"


def _from_base64(text: bytes) -> bytes:
    """Some clients break its lines, leave out its padding, or use the alphabet for URLs."""
    return binascii.a2b_base64(text.translate(_URL_SAFE) + b"==")


def decode(order: Decode, data: bytes) -> tuple[Decoded | Unusable, list[bytes]]:
    try:
        if order.kind == "image":
            return decode_image(_from_base64(data) if order.base64 else data, order.sizes)
        from flashover.media.videos import decode_frames, decode_video  # FFmpeg takes a while to load

        if not order.base64:
            return decode_video(data, order.sizes)
        files = list(map(_from_base64, data.split(b",", VIDEO_FRAMES)))  # vLLM takes a list of frames too
        if len(files) > 1 or files[0].startswith(_JPEG):
            return decode_frames(files, order.sizes)
        return decode_video(files[0], order.sizes)
    except InvalidRequest as error:
        return Unusable(str(error)), []
    except binascii.Error:
        return Unusable("its base64 is not valid"), []
    except MemoryError:
        return Unusable(f"decoding it takes more than {MEMORY >> 30} GiB of memory"), []
    except ImportError:
        raise
    except Exception:  # the libraries raise errors of many kinds
        return Unusable("it is damaged or cut off"), []


def main() -> None:
    for number in signal.SIGTERM, signal.SIGINT:  # these are for the server, which may be draining
        signal.signal(number, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    with suppress(OSError):  # a host that runs out of memory is to end this process, and not a runner
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.nice(5)
    with suppress(EOFError, BrokenPipeError):
        while True:
            order = msgspec.msgpack.decode(read_frame(sys.stdin.buffer), type=Decode)
            data = read_frame(sys.stdin.buffer)
            signal.alarm(SECONDS[order.kind])  # with no handler, this ends the process even inside a library
            answer, pixels = decode(order, data)
            signal.alarm(0)
            write_frames(sys.stdout.buffer, msgspec.msgpack.encode(answer), *pixels)
            del data, pixels
    os._exit(0)


if __name__ == "__main__":
    main()
