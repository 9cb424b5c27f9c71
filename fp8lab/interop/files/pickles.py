"""Translate a pickle into protocol 2, the only one that torch's restricted unpickler reads.

It only rewrites opcodes, and runs none of them.
"""

from __future__ import annotations

import pickletools
import struct
from itertools import pairwise

_TEXT = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_BYTES = ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8")


def in_protocol_2(data: bytes) -> bytes:
    """Protocol 2 names a class within one opcode, and later ones by two strings before it. So
    strings stay apart until the end, and are written out again wherever they are recalled."""
    parts: list[bytes | str] = [b"\x80\x02"]
    strings: dict[int, str] = {}
    memo_size = 0
    for (opcode, argument, start), (_, _, stop) in pairwise(pickletools.genops(data)):
        name = opcode.name
        if name in _TEXT:
            parts.append(str(argument))
        elif name in _BYTES and isinstance(argument, bytes | bytearray):
            parts += [b"c_codecs\nencode\n", argument.decode("latin1"), "latin1", b"\x86R"]
        elif name == "MEMOIZE":
            if isinstance(last := parts[-1], str):
                strings[memo_size] = last
            else:
                parts.append(b"r" + struct.pack("<I", memo_size))
            memo_size += 1
        elif name in ("BINGET", "LONG_BINGET") and isinstance(argument, int):
            parts.append(strings.get(argument, data[start:stop]))
        elif name == "STACK_GLOBAL":
            parts[-2:] = [f"c{parts[-2]!s}\n{parts[-1]!s}\n".encode()]
        elif name not in ("PROTO", "FRAME"):
            parts.append(data[start:stop])
    return b"".join(map(_encoded, parts)) + b"."


def _encoded(part: bytes | str) -> bytes:
    if isinstance(part, bytes):
        return part
    text = part.encode("utf-8", "surrogatepass")
    return b"X" + struct.pack("<I", len(text)) + text
