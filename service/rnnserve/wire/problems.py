"""The service's refusals. A code is stable; the detail is for people."""

from http import HTTPStatus
from typing import Any

STATUS_OF_CODE = {
    "malformed_body": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "cell_not_found": 404,
    "tensor_not_found": 404,
    "stream_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "cell_exists": 409,
    "no_weights": 409,
    "version_conflict": 409,
    "stream_exists": 409,
    "ambiguous_stream": 409,
    "stream_ended": 409,
    "seq_conflict": 409,
    "epoch_conflict": 409,
    "stream_expired": 410,
    "stream_lost": 410,
    "body_too_large": 413,
    "unsupported_media_type": 415,
    "invalid_request": 422,
    "invalid_descriptor": 422,
    "invalid_tensor": 422,
    "invalid_file": 422,
    "unsupported": 422,
    "limit_exceeded": 422,
    "result_not_finite": 422,
    "too_many_streams": 429,
    "head_too_large": 431,
    "internal_error": 500,
    "cell_damaged": 500,
    "not_ready": 503,
    "overloaded": 503,
    "store_unavailable": 503,
    "outcome_unknown": 503,
    "storage_full": 507,
}


class Problem(Exception):
    """A refusal, with any facts that a program needs in order to recover."""

    def __init__(self, code: str, detail: str, facts: dict[str, Any] | None = None) -> None:
        super().__init__(code, detail, facts)
        self.code = code
        self.detail = detail
        self.facts = facts or {}
        self.status = STATUS_OF_CODE[code]

    def __str__(self) -> str:
        return self.detail

    def detached(self) -> Problem:
        """A copy to keep or to raise: a traceback holds all that its frames held, bodies too."""
        return Problem(*self.args)

    @property
    def is_temporary(self) -> bool:
        return self.status in (429, 503)

    def headers(self) -> list[tuple[bytes, bytes]]:
        """Those that HTTP sends with it."""
        if self.is_temporary:
            return [(b"retry-after", b"1")]
        if self.status == 401:
            return [(b"www-authenticate", b"Bearer")]
        return []

    def details(self) -> dict[str, Any]:
        """The members of RFC 9457, with `code` and the facts as extensions."""
        return {
            "type": "about:blank",
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "code": self.code,
            "detail": self.detail,
            **self.facts,
        }
