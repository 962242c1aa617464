"""What every format of text refuses, and in which words."""

import re

MAX_RECORD_SIZE = 64 << 20
"""In characters."""
TOO_LARGE = f"a record may have at most {MAX_RECORD_SIZE >> 20} Mi characters"
NOT_UTF8 = "not UTF-8 text"


def is_utf8(text: str) -> bool:
    """Whether text that was decoded with `surrogateescape` was all UTF-8."""
    return text.isascii() or not re.search("[\udc80-\udcff]", text)
