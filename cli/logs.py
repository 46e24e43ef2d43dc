"""Structured logs for the long-running commands: one JSON object a line, on stderr."""

import logging
import re
from datetime import UTC, datetime

from truetally.core.keys import to_json

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s\"]+@")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return _CREDENTIALS.sub("", to_json(line).decode())


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("truetally").setLevel(level)
