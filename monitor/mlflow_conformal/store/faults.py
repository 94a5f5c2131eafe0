"""A fault of the store in one line, which tells a refusal, a full disk and an outage apart."""

import re

_AGAIN = "it is safe to run the job again"
_OUTAGE = f"Check that it is up, and MLFLOW_TRACKING_URI; {_AGAIN}"
_TIMED_OUT = "timed out|timeout expired"
_DOWN = "connection refused|actively refused"
_BUSY = r"too many 429 error|error code 429|429 Client Error|REQUEST_LIMIT_EXCEEDED"
_REFUSED = r"error code 403|403 Client Error|PERMISSION_DENIED"
# S3's words for a denial, and the bucket in an address or in boto3's "Failed to upload FILE to BUCKET/KEY".
_DENIED = r"Access ?Denied|Forbidden|\(403\)|InvalidAccessKeyId|SignatureDoesNotMatch|PERMISSION_DENIED"
_BUCKET = r"(?:s3://|Failed to upload .*? to )([\w.-]+)|when calling the \w+ operation(?!.*s3://)"
# What a server, a driver or the system says; what it means; and the remedy. The first to match counts.
_CAUSES = (
    (
        r"disk is full|disk full|no space left|quota exceeded|table \S+ is full",
        "its disk is full",
        f"Free some space; {_AGAIN}",
    ),
    (
        r"error code 401|401 Client Error|UNAUTHENTICATED",
        "it did not accept the credentials",
        "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
    ),
    (
        r"authentication failed|access denied for user|role \S+ does not exist",
        "the database did not accept the user and password",
        "Check them in MLFLOW_TRACKING_URI",
    ),
    (
        r"readonly database|read-only (file system|transaction)|permission denied for|command denied",
        "it refused this account the right to read or write there",
        f"Grant that right; {_AGAIN}",
    ),
    (
        r"parent directory .*does not exist",
        "the workspace has no folder for the experiments",
        "Create the folder that MLFLOW_CONFORMAL_EXPERIMENT_PREFIX names",
    ),
    (
        _BUSY,
        "it still limits this account's requests, after minutes of retries",
        f"Use fewer --workers; {_AGAIN}",
    ),
    (_DOWN, "it refused the connection", _OUTAGE),
    (_TIMED_OUT, "it did not answer in time", _OUTAGE),
    (r"too many 5\d\d error", "the server reports a fault of its own", f"Its log has the cause; {_AGAIN}"),
)
# The right that MLflow's authentication asks for, by the path of the request.
_RIGHTS = (
    (r"/(registered-models|model-versions)/(get|search)", "READ on the registered model"),
    (r"/model-versions/(set-tag|update)", "EDIT on the model's versions"),
    (r"/(registered-models|model-versions)/delete", "MANAGE on the registered model"),
    (r"/(registered-models|model-versions)/", "READ on the registered model, or EDIT to change it"),
    (r"/experiments/create", "the right to create experiments"),
    (r"/(experiments|runs|logged-models|mlflow-artifacts|artifacts)\b", "EDIT on the model's experiments"),
)


def explain(error: BaseException) -> str:
    """Return the cause of a fault and its remedy, with no secret and no SQL."""
    text = _whole_text(error)
    if bucket := denied_bucket(error):
        return (
            f"S3 denied this account {bucket}. Check its AWS credentials and the bucket's policy; {_AGAIN}."
        )
    if is_refusal(error):
        right = next((right for path, right in _RIGHTS if re.search(path, text)), "a right")
        return f"it refused this account, which lacks {right}. Ask its administrator for that; {_AGAIN}."
    for sign, cause, remedy in _CAUSES:
        if re.search(sign, text, re.IGNORECASE):
            return f"{cause}. {remedy}."
    said = " ".join(str(error).partition("[SQL:")[0].split())
    return f"{without_secrets(said)[:300].rstrip('.')}. {_OUTAGE}."


def denied_bucket(error: BaseException) -> str | None:
    """Name the bucket of artifacts that this account may not use, if that is the fault."""
    text = _whole_text(error)
    # A tracking server's own refusal may quote a bucket's address too.
    if "API request" in text or not (re.search(_DENIED, text) and (found := re.search(_BUCKET, text))):
        return None
    return f"the bucket {found[1]!r}" if found[1] else "the bucket of MLflow's artifacts"


def is_refusal(error: BaseException) -> bool:
    """Whether a server knows the account, and denies it a right."""
    is_refused = re.search(_REFUSED, _whole_text(error)) and "error code 401" not in str(error)
    return bool(is_refused and not denied_bucket(error))


def is_busy(error: BaseException) -> bool:
    """Whether a server asks for fewer requests."""
    return bool(re.search(_BUSY, _whole_text(error)))


def is_unanswered(error: BaseException) -> bool:
    # An error with a code of its own is an answer, whatever name it quotes.
    answered = getattr(error, "error_code", "INTERNAL_ERROR") != "INTERNAL_ERROR"
    return not answered and bool(re.search(f"{_TIMED_OUT}|{_DOWN}", _whole_text(error), re.IGNORECASE))


def _whole_text(error: BaseException | None) -> str:
    """Return an error's code and text, and those of its causes. A statement's values are users' text."""
    texts = []
    while error is not None:
        texts.append(f"{getattr(error, 'error_code', '')} {str(error).partition('[SQL:')[0]}")
        error = error.__cause__
    return " ".join(texts)


def without_secrets(text: str) -> str:
    """Return text with the credentials and query strings of its URLs left out.

    >>> without_secrets("at https://me:p@ss@host/mlflow?token=1 failed")
    'at https://host/mlflow failed'
    """
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://\S*@", "://", text))
