"""Posts JSON to a webhook. The URL is a secret, so the messages of `requests`, which contain it, are dropped."""

import time
from contextlib import suppress

from etlcraft_dagster.errors import EtlcraftError

_TIMEOUT_SECONDS = 10
_DEFAULT_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 30


def post_json(url: str, payload: dict[str, object]) -> None:
    """Post `payload` to `url`, with one retry after a transient failure. Raise `EtlcraftError` if it is not accepted.

    The retries of urllib3 are not used, because they log the URL.
    """
    error, retry_seconds = _send_request(url, payload)
    if retry_seconds is not None and retry_seconds <= _MAX_RETRY_SECONDS:
        time.sleep(retry_seconds)
        error, _ = _send_request(url, payload)
    if error:
        raise EtlcraftError(error)


def _send_request(url: str, payload: dict[str, object]) -> tuple[str | None, float | None]:
    """Return the error message, if any, and the seconds after which a retry may succeed, if it may."""
    import requests
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        # A redirect would be followed with a GET, which drops the payload and may still return 200.
        with requests.post(url, json=payload, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True) as response:
            status_code, retry_after = response.status_code, response.headers.get("Retry-After", "")
    except (requests.RequestException, ValueError) as error:
        # After a read timeout, the receiver may still be processing the message.
        delay = _DEFAULT_RETRY_SECONDS if isinstance(error, requests.ConnectionError) else None
        return f"the webhook could not be reached ({type(error).__name__}).", delay
    if 200 <= status_code < 300:
        return None, None
    retry_seconds: float = _DEFAULT_RETRY_SECONDS
    with suppress(InvalidHeader, ValueError, OverflowError):
        retry_seconds = Retry().parse_retry_after(retry_after)
    is_transient = status_code in (408, 429) or status_code >= 500
    return f"the webhook returned status {status_code}.", retry_seconds if is_transient else None
