import datetime
import ipaddress
import ssl
import time
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mlflow_conformal.notify import channel, senders
from tests.support.receiver import receiving


@pytest.fixture
def receiver():
    with receiving() as running:
        yield running


@pytest.fixture(autouse=True)
def only_local_destinations(receiver, monkeypatch):
    monkeypatch.setattr(senders, "PAGERDUTY_DEFAULT_URL", f"{receiver.url}/default")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("socket.getfqdn", lambda name="": "client.example")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between attempts, recorded instead of taken."""
    taken = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(taken), sleep=taken.append)
    monkeypatch.setattr(channel, "time", clock)
    return taken


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(senders, "SILENCE_SECONDS", 1.0)


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """A server's context for 127.0.0.1, and the file that makes a client trust it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=test server")
    day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, path = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return SimpleNamespace(context=context, authority=str(path))
