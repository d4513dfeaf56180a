"""Keeping secrets out of logs and of the job's status."""

import logging
import os
import re

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY")
_ADDRESS = re.compile(r"(\w+://)(?:[^/\s@]*:[^/\s@]*@)?([^\s?'\"]*)(\?[^\s'\"]*=[^\s'\",]*)?")


def redact(text: str) -> str:
    """Removes the values of secret-looking environment variables, and passwords and queries from addresses."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name.upper()):
            text = text.replace(value, "***")
    return _ADDRESS.sub(r"\1\2", text)


def error_lines(log: str) -> list[str]:
    """The lines of a log that name an error, without anything that looks like a key."""
    lines = re.findall(r"\w*(?:Error|error|Exception): .*", log)
    return [re.sub(r"[A-Za-z0-9_+=-]{30,}", "***", redact(line))[:400] for line in lines]


class RedactingFormatter(logging.Formatter):
    """Formats log records without the secrets that `redact` knows."""

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))
