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
        if id := request_id.get():
            entry["request_id"] = id.decode()
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _has_no_query(record: logging.LogRecord) -> bool:
    """uvicorn logs each WebSocket's query, where a caller may have put a key."""
    return '"WebSocket %s"' not in str(record.msg)


def configuration(level: str) -> dict[str, Any]:
    """For `logging.config.dictConfig`."""
    # Below INFO, the libraries log headers, and so keys.
    of_server = "INFO" if level == "debug" else level.upper()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": JsonFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "rnnserve": {"level": level.upper()},
            "uvicorn.error": {"level": of_server, "filters": [_has_no_query]},
        },
    }
