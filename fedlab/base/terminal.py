"""Names from a user's file must not reach the terminal as control codes."""

import logging
import sys

logger = logging.getLogger("fedlab")


def escaped(text: str) -> str:
    """Each character that a terminal would obey, or not show, as Python writes it."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return escaped(text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    print(printable(text), flush=True)


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escaped(record.getMessage()), None
    if record.exc_info:
        record.exc_text = escaped(logging.Formatter().formatException(record.exc_info))
    return True


logger.addFilter(_escape_record)
