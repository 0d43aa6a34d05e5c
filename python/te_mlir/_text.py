"""The bytes of a user's file, as text."""

import codecs

BYTECODE_MAGIC = b"ML\xefR"


def decode_text(contents: bytes) -> str:
    """Follows a byte order mark. As for the programs, a comment need not be UTF-8."""
    is_utf16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return contents.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
