"""Logs as text or as one JSON object a line. Facts go in `extra`, and never include a secret."""

import json
import logging
import re
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "data"}
# The net under libraries' messages, which may quote a URL or a header.
_SECRETS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=password=)[^\s&\"]+|fedval_[a-z]+_[0-9a-f]{48}")


class Formatter(logging.Formatter):
    def __init__(self, style: str) -> None:
        super().__init__()
        self._json = style == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        facts = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._json:
            entry = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            entry |= {"message": record.getMessage(), **facts}
            line = json.dumps(entry | ({"traceback": trace} if trace else {}), default=str)
        else:
            # Quoting keeps a line break or a terminal escape in a name from forging a line.
            pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in facts.items())
            line = " ".join([time, record.levelname, record.getMessage(), *pairs])
            line += f"\n{trace}" if trace else ""
        return _SECRETS.sub("***", line)


def configure(style: str) -> None:
    """Send this process's logs to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(style))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("fedval").setLevel(logging.INFO)
    logging.captureWarnings(True)
