import base64
import hmac
import time

import pytest
import standardwebhooks

from mlflow_conformal.errors import InputError
from mlflow_conformal.notify import open_channels
from mlflow_conformal.notify.senders import signature
from tests.support.notices import naming, notice


def test_the_body_is_the_notice_and_retries_share_a_key(receiver):
    receiver.script = [500]
    sent = naming("<b>é</b>\n")
    open_channels(webhook=[f"{receiver.url}/in"])[0].send(sent)
    assert len(receiver.requests) == 2
    for request in receiver.requests:
        assert (request.path, request.json) == ("/in", sent.to_dict())
        assert request.headers["Content-Type"] == "application/json"
        assert request.headers["Idempotency-Key"] == sent.key
        assert "Webhook-Signature" not in request.headers


@pytest.mark.parametrize(
    ("secret", "key"), [("plain words\n", b"plain words"), ("whsec_AAECAw==", b"\0\1\2\3")]
)
def test_a_receiver_can_verify_the_signature(receiver, monkeypatch, secret, key):
    monkeypatch.setenv("MLFLOW_CONFORMAL_WEBHOOK_SECRET", secret)
    before = int(time.time())
    open_channels(webhook=[receiver.url])[0].send(notice())
    (request,) = receiver.requests
    timestamp = request.headers["webhook-timestamp"]
    signed = f"{request.headers['webhook-id']}.{timestamp}.".encode() + request.body
    expected = base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    assert request.headers["webhook-signature"] == f"v1,{expected}"
    assert before <= int(timestamp) <= time.time()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"),
        ("whsec_AAECAw", "whsec_AAECAw"),
        ("plain wörds", "plain wörds".encode()),
        ("plain words", "whsec_cGxhaW4gd29yZHM="),
    ],
)
def test_the_standard_library_of_webhooks_verifies_every_attempt(receiver, monkeypatch, ours, theirs):
    monkeypatch.setenv("MLFLOW_CONFORMAL_WEBHOOK_SECRET", ours)
    receiver.script, sent = [500], naming("é")
    open_channels(webhook=[receiver.url])[0].send(sent)
    verify = standardwebhooks.Webhook(theirs).verify
    assert [verify(each.body, dict(each.headers)) for each in receiver.requests] == [sent.to_dict()] * 2
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        verify(b"{}", dict(receiver.requests[0].headers))


def test_the_signature_matches_the_published_example_of_standard_webhooks():
    key = base64.b64decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    signed = signature(key, "msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", b'{"test": 2432232314}')
    assert signed == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


@pytest.mark.parametrize("secret", ["whsec_", "whsec_not base64!"])
def test_a_damaged_secret_is_refused_rather_than_left_unsigned(receiver, monkeypatch, secret):
    monkeypatch.setenv("MLFLOW_CONFORMAL_WEBHOOK_SECRET", secret)
    with pytest.raises(InputError, match="must be base64"):
        open_channels(webhook=[receiver.url])


def test_the_url_can_come_from_a_variable(receiver, monkeypatch):
    monkeypatch.setenv("ALERT_URL", f"{receiver.url}/hidden\n")
    (channel,) = open_channels(webhook=["env:ALERT_URL"])
    channel.send(notice())
    assert receiver.requests[0].path == "/hidden"
    assert channel.name == "webhook env:ALERT_URL"


def test_the_key_follows_the_destination_and_not_the_password(receiver):
    def key(login, path):
        return open_channels(webhook=[receiver.url.replace("//", f"//{login}") + path])[0].key

    assert key("me:old@", "/a") == key("me:new@", "/a") != key("me:new@", "/b")


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1/s3cr3t",
        "ftp://127.0.0.1/s3cr3t",
        "https:///s3cr3t",
        "http://127.0.0.1:s3cr3t/",
        "http://[s3cr3t/",
        "http://127.0.0.1/s3cr3t\nX: y",
        "env:https://127.0.0.1/s3cr3t",
    ],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(InputError, match="webhook") as raised:
        open_channels(webhook=[url])
    assert "s3cr3t" not in str(raised.value)
