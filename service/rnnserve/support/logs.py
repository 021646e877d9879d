"""Logs as one JSON object a line, so that no caller's text can pass for a line or a field."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

request_id: ContextVar[bytes | None] = ContextVar("request_id", default=None)


class JsonFormatter(logging.Formatter):
    """Adds what a call passes as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        current_request = request_id.get()
        if current_request:
            entry["request_id"] = current_request.decode()
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _drop_handshakes(record: logging.LogRecord) -> bool:
    """uvicorn logs each WebSocket's URL, and a caller may have put a key in its query."""
    return '"WebSocket %s"' not in str(record.msg)


def _drop_bad_text(record: logging.LogRecord) -> bool:
    """uvicorn logs a text frame that is not UTF-8 as an error, and quotes from it."""
    return not (record.exc_info and record.exc_info[0] is UnicodeDecodeError)


def configuration(level: str) -> dict[str, Any]:
    """For `logging.config.dictConfig`."""
    # Libraries never log at DEBUG, where they would show headers, and so keys.
    uvicorn_level = "INFO" if level == "debug" else level.upper()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": JsonFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "rnnserve": {"level": level.upper()},
            "rnncell.compiling": {"level": level.upper()},
            "uvicorn.error": {
                "level": uvicorn_level,
                "filters": [_drop_handshakes, _drop_bad_text],
            },
        },
    }
