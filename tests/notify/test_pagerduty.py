import pytest

from mlflow_conformal.notify import DeliveryError, open_channels, send_test
from tests.support.notices import ALERT, RUN_URL, naming, notice

KEY = "k" * 32


@pytest.fixture
def channel(receiver, monkeypatch):
    receiver.otherwise = 202
    monkeypatch.setenv("MLFLOW_CONFORMAL_PAGERDUTY_KEY", KEY)
    monkeypatch.setenv("MLFLOW_CONFORMAL_PAGERDUTY_URL", f"{receiver.url}/v2/enqueue")
    return open_channels(pagerduty=True)[0]


def test_an_alert_is_triggered_and_resolved_under_its_id(channel, receiver):
    channel.send(notice())
    channel.send(notice(state="resolved"))
    trigger, resolve = receiver.documents
    details = {"Model": "models:/churn/3", "Stream": "default", "Since": ALERT.since, "Alert": ALERT.id}
    assert trigger == {
        "routing_key": KEY,
        "dedup_key": ALERT.id,
        "event_action": "trigger",
        "client": "mlflow-conformal",
        "links": [{"href": RUN_URL, "text": "Open in MLflow"}],
        "payload": {
            "summary": ALERT.message,
            "source": "models:/churn/3",
            "severity": "critical",
            "class": "coverage_under",
            "custom_details": {"Message": ALERT.message, **details},
        },
    }
    assert resolve == {"routing_key": KEY, "dedup_key": ALERT.id, "event_action": "resolve"}
    assert {request.path for request in receiver.requests} == {"/v2/enqueue"}


def test_long_names_fit_the_limits(channel, receiver):
    channel.send(naming("é" * 600_000))
    (request,) = receiver.requests
    assert 1000 < len(request.json["payload"]["summary"].encode()) <= 1024
    assert len(request.body) < 512_000


def actions(receiver):
    assert len({document["dedup_key"] for document in receiver.documents}) == 1
    return [document["event_action"] for document in receiver.documents]


def test_a_test_leaves_no_incident_open(channel, receiver):
    send_test(channel)
    assert actions(receiver) == ["trigger", "resolve"]
    assert receiver.documents[0]["payload"]["summary"].startswith("This is a test")


def test_a_test_whose_trigger_seemed_to_fail_is_still_resolved(channel, receiver):
    receiver.script = [504, 504, 504]
    with pytest.raises(DeliveryError, match="HTTP 504"):
        send_test(channel)
    assert actions(receiver) == ["trigger"] * 3 + ["resolve"]


def test_a_test_that_could_not_be_resolved_says_so(channel, receiver):
    receiver.script = [202, 400]
    with pytest.raises(DeliveryError, match="The test incident is open"):
        send_test(channel)
