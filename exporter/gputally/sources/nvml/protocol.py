"""What the child process sends to its supervisor."""

import struct

import msgspec

from gputally.model import Record
from gputally.model.hardware import Reading

LENGTH = struct.Struct("!I")


class Reply(Record, frozen=True):
    """A reading, or the problem after which the child exits."""

    reading: Reading | None = None
    problem: str = ""
    code: int | None = None  # NVML's


decode = msgspec.msgpack.Decoder(Reply).decode


def frame(reply: Reply) -> bytes:
    body = msgspec.msgpack.encode(reply)
    return LENGTH.pack(len(body)) + body
