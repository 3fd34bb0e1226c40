"""Sorts S3's failures into those that pass and those that the user has to mend."""

import errno

_PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",  # Completing an upload or a copy reports this with status 200.
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


def diagnose(error: Exception) -> tuple[int, str, str]:
    """An errno, the reason, and advice. `EIO` marks what is worth another try."""
    import aiohttp
    from botocore import exceptions, parsers

    # s3fs wraps the server's answer in an OSError that no longer tells a bucket from a key.
    answer = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
    if isinstance(answer, exceptions.ClientError):
        details = answer.response.get("Error", {})
        status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return _diagnose_answer(status, details.get("Code", ""), details.get("Message", ""))
    reason = str(error) or type(error).__name__
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return errno.EACCES, "No complete credentials were found", _CREDENTIALS
    if isinstance(error, exceptions.ConnectionError):
        return errno.EIO, reason, "Check the network, and AWS_ENDPOINT_URL."
    broken_transfers = (
        aiohttp.ClientError,
        exceptions.FlexibleChecksumError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
        ConnectionError,
        TimeoutError,
    )
    if isinstance(error, broken_transfers):
        return errno.EIO, reason, ""
    return errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EINVAL, reason, ""


def _diagnose_answer(status: int, code: str, message: str) -> tuple[int, str, str]:
    reason = f"{message or 'The request failed'} ({code or status})"
    if code == "NoSuchBucket":  # Not ENOENT, which callers take for an empty folder.
        return errno.ENXIO, "The bucket doesn't exist", "Create it, or check AWS_ENDPOINT_URL."
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        return errno.EACCES, reason, "Check the credentials, and what the bucket lets them do."
    if status == 501:
        return errno.ENOSYS, reason, ""
    if status >= 500 or status in (408, 429) or code in _PASSING_CODES:
        return errno.EIO, reason, ""
    return {404: errno.ENOENT, 412: errno.EEXIST}.get(status, errno.EINVAL), reason, ""
