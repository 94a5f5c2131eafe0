import html
import re

import pytest

from mlflow_conformal.notify import open_channels
from tests.support.notices import ALERT, RUN_URL, naming, notice


@pytest.fixture
def post(receiver, monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_SLACK_URL", receiver.url)

    def send(sent):
        open_channels(slack=True)[0].send(sent)
        return receiver.documents[-1]

    return send


def texts(document, kind):
    found = [text for block in document["blocks"] for text in block.get("elements") or [block["text"]]]
    return [text["text"] for text in found if text["type"] == kind]


def test_a_message_gives_the_verdict_and_links_to_the_run(post):
    document = post(notice())
    assert texts(document, "plain_text") == [
        "[CRITICAL] churn/3: coverage under",
        ALERT.message,
        f"Model: models:/churn/3 · Stream: default · Since: {ALERT.since} · Alert: {ALERT.id}",
    ]
    assert texts(document, "mrkdwn") == [f"<{RUN_URL}|Open in MLflow>"]
    assert ALERT.message in document["text"]


def test_a_resolved_alert_says_so(post):
    assert post(notice(state="resolved"))["text"].startswith("[RESOLVED] churn/3")


@pytest.mark.parametrize(
    "name", ["<b>x</b>", "a|b", "../x", "@channel", "<!channel>", "o'brien", "*x*", ":fire:", "&lt;", "a\nb"]
)
def test_names_stay_plain_text(post, name):
    document = post(naming(name))
    for text in [document["text"], *texts(document, "plain_text")]:
        assert not re.search("[<>\n]", text)
        assert name.replace("\n", " ") in html.unescape(text)
    assert texts(document, "mrkdwn") == [f"<{RUN_URL}|Open in MLflow>"]
    assert document["mrkdwn"] is False
    assert "link_names" not in document


def test_a_link_cannot_end_early(post):
    document = post(notice(url="http://mlflow.example/#/models/a|b><!here>?x=1&y=2"))
    link = "<http://mlflow.example/#/models/a%7Cb%3E%3C!here%3E?x=1&amp;y=2|Open in MLflow>"
    assert texts(document, "mrkdwn") == [link]


@pytest.mark.parametrize("letter", ["x", "&", "😀"])
def test_long_text_is_cut_to_the_limits_and_keeps_the_advice(post, letter):
    long = letter * 5000
    document = post(notice(model=long, message=f"{long} So retrain.", url=f"http://mlflow.example/{long}"))
    header, message, details = texts(document, "plain_text")
    assert 100 < len(header.encode()) <= 150
    assert max(len(message), len(details), len(document["text"])) <= 3000
    assert message.endswith("So retrain.")
    assert not re.search("&(?!amp;)", header + message)
    assert texts(document, "mrkdwn") == []


def test_the_last_of_eight_workers_waits_its_turn_as_often_as_slack_asks(post, receiver, pauses):
    receiver.script = [(429, {"Retry-After": "1"})] * 7
    post(notice())
    assert (pauses, len(receiver.requests)) == ([1] * 7, 8)
