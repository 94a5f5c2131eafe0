"""What the three HTTP channels do when the other end misbehaves."""

import logging
import time
import traceback
from datetime import timedelta
from email.utils import formatdate

import pytest

from mlflow_conformal import watchdog
from mlflow_conformal.notify import Channel, DeliveryError, open_channels, senders
from tests.support.notices import notice
from tests.support.receiver import HANG_UP, SILENCE, TRICKLE, receiving

SECRET = "s3cr3t"


@pytest.fixture(params=["webhook", "slack", "pagerduty"])
def channel(request, receiver, monkeypatch):
    url = f"{receiver.url.replace('//', f'//user:{SECRET}@')}/hooks/{SECRET}?token={SECRET}"
    for name, value in {"SLACK_URL": url, "PAGERDUTY_URL": url}.items():
        monkeypatch.setenv(f"MLFLOW_CONFORMAL_{name}", value)
    for name in ("PAGERDUTY_KEY", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"MLFLOW_CONFORMAL_{name}", SECRET)
    return open_channels(**{request.param: [url] if request.param == "webhook" else True})[0]


@pytest.fixture
def webhook(receiver):
    return open_channels(webhook=[receiver.url])[0]


@pytest.mark.parametrize("fault", [500, 503, 408, 429, HANG_UP, SILENCE])
def test_a_passing_fault_is_retried_with_the_same_body(channel, receiver, pauses, fault, request):
    if fault == SILENCE:
        request.getfixturevalue("impatient")
    receiver.script = [fault]
    channel.send(notice())
    first, second = receiver.requests
    assert first.body == second.body
    assert pauses == [0.5]


def test_a_lasting_fault_fails_after_three_attempts(channel, receiver, pauses):
    receiver.otherwise = 500
    with pytest.raises(DeliveryError, match="in 3 attempts: it answered HTTP 500"):
        channel.send(notice())
    assert len(receiver.requests) == 3
    assert pauses == [0.5, 1.5]


def test_a_server_that_never_answers_is_reported(webhook, receiver, monkeypatch):
    monkeypatch.setattr(senders, "SILENCE_SECONDS", 0.1)
    receiver.otherwise = SILENCE
    with pytest.raises(DeliveryError, match="in 3 attempts: it did not answer in time"):
        webhook.send(notice())


def test_a_reply_that_trickles_in_is_named_by_the_watchdog(webhook, receiver):
    receiver.script, reasons = [TRICKLE], []

    def end(reason):
        reasons.append(reason)
        receiver.closing.set()

    with watchdog.watching(timedelta(seconds=1), end):
        webhook.send(notice())
    assert f"waiting for {webhook.name}" in reasons[0]


def test_a_server_that_always_asks_for_a_wait_is_left_to_the_next_job(webhook, receiver, pauses):
    receiver.otherwise = (429, {"Retry-After": "5"})
    with pytest.raises(DeliveryError, match="in 4 attempts: it answered HTTP 429"):
        webhook.send(notice())
    assert pauses == [5, 5, 5]


def test_the_wait_that_a_429_asks_for_is_kept(channel, receiver, pauses):
    receiver.script = [(429, {"Retry-After": "7"})]
    channel.send(notice())
    assert pauses == [7]


def test_retry_after_may_be_a_date(webhook, receiver, pauses):
    receiver.script = [(503, {"Retry-After": formatdate(time.time() + 3600, usegmt=True)})]
    with pytest.raises(DeliveryError, match=r"asked for a wait of 3,[56]\d\d s"):
        webhook.send(notice())


@pytest.mark.parametrize("value", ["soon", "-5", "nan", "Wed, 21 Oct 2015 07:28:00 GMT"])
def test_a_retry_after_that_asks_for_nothing_gets_the_usual_pause(webhook, receiver, pauses, value):
    receiver.script = [(429, {"Retry-After": value})]
    webhook.send(notice())
    assert pauses == [0.5]


def test_a_long_wait_is_left_to_the_next_job(channel, receiver, pauses):
    receiver.script = [(429, {"Retry-After": "30"})]
    with pytest.raises(DeliveryError, match="HTTP 429 and asked for a wait of 30 s"):
        channel.send(notice())
    assert (len(receiver.requests), pauses) == (1, [])


@pytest.mark.parametrize("status", [400, 403, 404, 410])
def test_a_refusal_is_not_retried(channel, receiver, status):
    receiver.otherwise = status
    with pytest.raises(DeliveryError, match=f"HTTP {status}"):
        channel.send(notice())
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_neither_followed_nor_a_success(channel, receiver, status):
    receiver.script = [(status, {"Location": f"{receiver.url}/elsewhere"})]
    with pytest.raises(DeliveryError, match="redirects are not followed"):
        channel.send(notice())
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("fault", [400, 500, HANG_UP, (302, {"Location": f"/{SECRET}"}), (500, {"a b": ""})])
def test_no_secret_is_shown_or_logged(channel, receiver, fault, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.otherwise = fault
    with pytest.raises(DeliveryError) as raised:
        channel.send(notice())
    shown = [*traceback.format_exception(raised.value), caplog.text, repr(channel), channel.name, channel.key]
    assert SECRET not in "".join(shown)


def test_other_requests_are_still_logged(webhook, receiver, caplog):
    import requests

    caplog.set_level(logging.DEBUG)
    webhook.send(notice())
    requests.post(f"{receiver.url}/theirs", timeout=30)
    assert "/theirs" in caplog.text


def test_https_is_verified(tls, monkeypatch):
    with receiving(tls=tls.context) as secure:
        (channel,) = open_channels(webhook=[secure.url])
        with pytest.raises(DeliveryError, match="TLS failed"):
            channel.send(notice())
        assert secure.requests == []
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", tls.authority)
        channel.send(notice())
        assert len(secure.requests) == 1


def test_an_unforeseen_error_is_a_failed_delivery_without_its_text():
    def attempt(notice):
        raise ValueError(SECRET)

    with pytest.raises(DeliveryError, match=r"^Could not deliver to Slack: sending raised ValueError\.$"):
        Channel("slack-0", "Slack", attempt).send(notice())
