import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.notify import open_channels, send_test
from mlflow_conformal.options.monitoring import ChannelOptions
from mlflow_conformal.validation import parse_options


@pytest.fixture
def everything(receiver, monkeypatch):
    settings = {
        "SLACK_URL": receiver.url,
        "PAGERDUTY_KEY": "k" * 32,
        "PAGERDUTY_URL": receiver.url,
        "SMTP_HOST": "127.0.0.1",
        "SMTP_FROM": "monitor@example.com",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"MLFLOW_CONFORMAL_{name}", value)
    return {
        "webhook": [receiver.url],
        "slack": True,
        "pagerduty": True,
        "email": ["ml@example.com"],
        "on_alert": print,
    }


def test_nothing_asked_for_opens_nothing(everything):
    assert open_channels() == []


def test_only_pagerduty_skips_warnings_by_default(everything, receiver):
    severities = [channel.min_severity for channel in open_channels(**everything)]
    assert severities == ["warning", "warning", "critical", "warning", "warning"]
    assert receiver.requests == []


def test_each_kind_has_its_own_minimum_severity(everything):
    channels = open_channels(**everything, min_severity={"slack": "critical", "pagerduty": "warning"})
    assert [channel.name for channel in channels if channel.min_severity == "critical"] == ["Slack"]


def test_stored_keys_never_change(everything, monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_SLACK_URL", "https://slack.example/hook")
    channels = open_channels(**{**everything, "webhook": ["https://hooks.example/in"]})
    assert [channel.key for channel in channels] == [
        "webhook-0b3eddc91c879a31",
        "slack-220a741b5e3aa7e0",
        "pagerduty-5e318f8cf9cbe249",
        "email-7196167ca09abf96",
        "on_alert",
    ]


def test_a_destination_given_twice_counts_once(everything, receiver, monkeypatch):
    monkeypatch.setenv("ALERT_URL", receiver.url)
    addresses = ["a@example.com", "A@example.com", "b@example.com"]
    assert len(open_channels(webhook=[receiver.url, "env:ALERT_URL"], email=addresses)) == 3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"slack": True}, "MLFLOW_CONFORMAL_SLACK_URL is unset or empty"),
        ({"pagerduty": True}, "MLFLOW_CONFORMAL_PAGERDUTY_KEY is unset or empty"),
        ({"email": ["ml@example.com"]}, "MLFLOW_CONFORMAL_SMTP_HOST is unset or empty"),
        ({"webhook": ["env:MLFLOW_CONFORMAL_ABSENT"]}, "MLFLOW_CONFORMAL_ABSENT is unset or empty"),
        ({"slack": "https://slack.example/hook"}, "slack must be true or false"),
        ({"webhook": [3]}, "webhook must be a URL"),
        ({"min_severity": "critical"}, "Write it as in slack=critical"),
        ({"min_severity": {"teams": "critical"}}, "got 'teams'"),
        ({"min_severity": {"slack": "high"}}, "must be warning or critical, got 'high'"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        open_channels(**vars(parse_options(ChannelOptions, settings)))


def test_on_alert_must_be_a_function():
    with pytest.raises(InputError, match="on_alert must be a function"):
        open_channels(on_alert="print")


def test_each_test_message_is_new_and_plainly_a_test(everything, receiver):
    webhook, slack = open_channels(webhook=[receiver.url], slack=True)
    for channel in (webhook, webhook, slack):
        send_test(channel)
    first, second, message = receiver.documents
    assert first["key"] != second["key"]
    assert first["alert"]["id"].startswith("test-")
    assert message["text"].startswith("[TEST] mlflow-conformal. This is a test")
