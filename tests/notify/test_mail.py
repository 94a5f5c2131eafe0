import logging
import traceback

import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.notify import DeliveryError, open_channels, send_test
from mlflow_conformal.notify.senders import _mail_server
from tests.support.mailbox import HANG_UP, SILENCE, running_mailbox
from tests.support.notices import ALERT, RUN_URL, naming, notice

PASSWORD = "s3cr3t"
LOGIN = {"user": "me", "password": PASSWORD}


@pytest.fixture
def configure(monkeypatch):
    def channel_with(**settings):
        for name, value in {"host": "127.0.0.1", "from": "monitor@example.com", **settings}.items():
            monkeypatch.setenv(f"MLFLOW_CONFORMAL_SMTP_{name.upper()}", str(value))
        return open_channels(email=["ml@example.com"])[0]

    return channel_with


@pytest.fixture
def mailbox():
    with running_mailbox() as running:
        yield running


@pytest.fixture
def channel(mailbox, configure):
    return configure(port=mailbox.port, security="none")


def test_a_mail_gives_the_verdict_and_links_to_the_run(channel, mailbox):
    channel.send(notice())
    ((recipients, mail),) = mailbox.accepted
    assert (recipients, mail["From"]) == (["ml@example.com"], "monitor@example.com")
    assert mail["Subject"] == "[CRITICAL] churn/3: coverage under"
    assert mail.get_content().splitlines()[:3] == [ALERT.message, "", RUN_URL]


def test_one_change_has_one_message_id_and_one_alert_has_one_thread(channel, mailbox):
    for sent in (notice(), notice(), notice(state="resolved"), notice(id="other")):
        channel.send(sent)
    first, again, resolved, other = mailbox.offered
    assert first["Message-ID"] == again["Message-ID"] != resolved["Message-ID"]
    assert first["References"] == resolved["References"] != other["References"]


@pytest.mark.parametrize(
    "name",
    [
        "<b>x</b>",
        "a|b",
        "o'brien",
        "é😀",
        "x\r\nBcc: b@example.com",
        "x\u2028y",
        "=?utf-8?q?a=0Ab?=",
        "\ud800x",
    ],
)
def test_names_stay_plain_text(channel, mailbox, name):
    channel.send(naming(name))
    ((recipients, mail),) = mailbox.accepted
    shown = " ".join(name.replace("\ud800", "").split())
    assert shown in mail["Subject"] and shown in mail.get_content()
    assert (recipients, mail["Bcc"], mail.get_content_type()) == (["ml@example.com"], None, "text/plain")


def test_a_long_message_arrives_whole(channel, mailbox):
    channel.send(naming("x" * 5000))
    assert f"Worst: {'x' * 5000}." in mailbox.accepted[0][1].get_content()


@pytest.mark.parametrize("fault", ["451 Local error", "421 Too many messages", HANG_UP])
def test_a_passing_fault_is_retried_under_the_same_message_id(channel, mailbox, fault):
    mailbox.script = [fault]
    channel.send(notice())
    first, second = mailbox.offered
    assert first["Message-ID"] == second["Message-ID"]
    assert len(mailbox.accepted) == 1


def test_a_slow_server_is_waited_for_and_gets_one_copy(channel, mailbox, monkeypatch):
    monkeypatch.setattr("mlflow_conformal.notify.senders.GREETING_SECONDS", 1.0)
    mailbox.seconds_to_accept = 1.3
    channel.send(notice())
    assert len(mailbox.offered) == len(mailbox.accepted) == 1


def test_a_mail_that_is_never_confirmed_is_left_to_the_next_job(channel, mailbox, monkeypatch):
    monkeypatch.setattr("mlflow_conformal.notify.senders.REPLY_SECONDS", 1.0)
    monkeypatch.setattr("mlflow_conformal.notify.channel.RETRY_SECONDS", 1.0)
    mailbox.script = [SILENCE]
    with pytest.raises(DeliveryError, match=r"ml@example\.com: it did not answer in time"):
        channel.send(notice())
    assert len(mailbox.offered) == 1


@pytest.mark.parametrize("message", [".", ".hidden é"])
def test_a_line_that_starts_with_a_dot_arrives_whole(channel, mailbox, message):
    channel.send(notice(message=message))
    assert mailbox.accepted[0][1].get_content().splitlines()[:3] == [message, "", RUN_URL]


def test_a_long_domain_leaves_the_thread_readable(mailbox, configure):
    domain = f"{'monitoring.' * 6}example.com"
    configure(port=mailbox.port, security="none", **{"from": f"m@{domain}"}).send(notice())
    assert dict(mailbox.offered[0].raw_items())["References"].endswith(f"@{domain}>")


@pytest.mark.parametrize(("reply", "attempts"), [("451 Local error", 3), ("554 Rejected", 1)])
def test_a_lasting_fault_fails(channel, mailbox, reply, attempts):
    mailbox.script = [reply] * 5
    with pytest.raises(DeliveryError, match=rf"email ml@example.com.*\(SMTP {reply[:3]}\)"):
        channel.send(notice())
    assert len(mailbox.offered) == attempts


def test_a_recipient_is_retried_only_when_the_refusal_is_temporary(channel, mailbox):
    mailbox.recipient_script = ["450 Greylisted", "550 No such user"]
    with pytest.raises(DeliveryError, match=r"in 2 attempts: the server refused the recipient \(SMTP 550\)"):
        channel.send(notice())


def test_a_failed_goodbye_does_not_repeat_the_mail(channel, mailbox):
    mailbox.drops_at_quit = True
    channel.send(notice())
    assert len(mailbox.offered) == 1


def test_a_test_mail_is_plainly_a_test(channel, mailbox):
    send_test(channel)
    assert mailbox.accepted[0][1]["Subject"] == "[TEST] mlflow-conformal"


@pytest.mark.parametrize("security", ["starttls", "ssl"])
def test_the_password_goes_only_to_a_verified_server(configure, tls, monkeypatch, security):
    with running_mailbox(password=PASSWORD, **{security: tls.context}) as mailbox:
        channel = configure(port=mailbox.port, security=security, **LOGIN)
        with pytest.raises(DeliveryError, match="certificate is not trusted"):
            channel.send(notice())
        assert mailbox.logins == []
        monkeypatch.setenv("SSL_CERT_FILE", tls.authority)
        channel.send(notice())
        assert (mailbox.logins, len(mailbox.accepted)) == ([("me", True)], 1)


def test_a_server_without_starttls_gets_neither_password_nor_mail(mailbox, configure):
    with pytest.raises(DeliveryError, match="does not offer STARTTLS"):
        configure(port=mailbox.port, **LOGIN).send(notice())
    assert mailbox.logins == mailbox.offered == []


def test_a_wrong_password_is_reported_and_not_shown(configure, tls, monkeypatch, caplog):
    monkeypatch.setenv("SSL_CERT_FILE", tls.authority)
    caplog.set_level(logging.DEBUG, "mlflow_conformal")
    with running_mailbox(password="another", starttls=tls.context) as mailbox:
        channel = configure(port=mailbox.port, **LOGIN)
        with pytest.raises(DeliveryError, match=r"refused the user and password \(SMTP 535\)") as raised:
            channel.send(notice())
    assert PASSWORD not in "".join([*traceback.format_exception(raised.value), repr(channel), caplog.text])


@pytest.mark.parametrize(
    ("settings", "port", "security"),
    [({}, 587, "starttls"), ({"port": 465}, 465, "ssl"), ({"security": "SSL"}, 465, "ssl")],
)
def test_port_and_security_imply_each_other(configure, settings, port, security):
    configure(**settings)
    server = _mail_server()
    assert (server.port, server.security) == (port, security)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"security": "none", **LOGIN}, "never sent in the clear"),
        ({"security": "tls"}, "must be starttls, ssl or none, got 'tls'"),
        ({"port": "70000"}, "from 1 to 65535"),
        ({"user": "me"}, "SMTP_PASSWORD is unset"),
        ({"password": PASSWORD}, "SMTP_USER is unset"),
        ({"user": "me", "password": f"{PASSWORD}é"}, "must be ASCII"),
        ({"host": f"smtp://me:{PASSWORD}@127.0.0.1"}, "bare host name"),
        ({"host": "127.0.0.1:25"}, "bare host name"),
        ({"from": ""}, "SMTP_FROM is unset"),
        ({"from": "a@example.com\nBcc: b@example.com"}, "one bare ASCII address"),
    ],
)
def test_bad_settings_are_refused_before_any_work(configure, settings, complaint):
    with pytest.raises(InputError, match=complaint) as raised:
        configure(**settings)
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize("address", ["ml", "a@example.com,b@example.com", "a@example.com\nBcc: b", ""])
def test_a_bad_recipient_is_refused(address):
    with pytest.raises(InputError, match="email must be one bare ASCII address"):
        open_channels(email=[address])
