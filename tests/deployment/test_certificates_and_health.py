from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

from protocols.errors import InputError
from protocols.study.cards import private_pem
from protocols.transport.certificates import Certificate, make_certificate
from protocols.transport.health import CONNECTED, health_endpoint
from protocols.transport.superlink import free_port


@pytest.mark.parametrize("host", ["coordinator.example.org", "127.0.0.1", "::1"])
def test_a_certificate_is_good_for_its_own_name_only(tmp_path, host):
    certificate = make_certificate(tmp_path, host=host)
    authority = certificate.chain.read_text()
    certificate.check(host=host, authority=authority)
    assert certificate.key.stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="would not accept"):
        certificate.check(host="other.example.org", authority=authority)
    with pytest.raises(InputError, match="would not accept"):
        certificate.check(host=host, authority=None)


def test_any_certificate_of_a_chain_can_be_pinned_whatever_pythons_defaults(tmp_path):
    """These have no key identifiers, which the strict default of Python 3.13 would refuse."""
    now, pems, issuer = datetime.now(UTC), [], None
    for name in ("root", "intermediate", "localhost"):
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        signer, signing_key = issuer or (subject, key)
        dates = now - timedelta(days=1), now + timedelta(days=1)
        made = (
            x509.CertificateBuilder(signer, subject, key.public_key(), len(pems) + 1, *dates)
            .add_extension(x509.BasicConstraints(name != "localhost", None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .sign(signing_key, hashes.SHA256())
        )
        pems.insert(0, made.public_bytes(serialization.Encoding.PEM).decode())
        issuer = subject, key
    certificate = Certificate(chain=tmp_path / "chain", key=tmp_path / "key")
    certificate.chain.write_text("".join(pems))
    certificate.key.write_bytes(private_pem(key))
    for pinned in pems:
        certificate.check(host="localhost", authority=pinned)


def test_a_key_must_match_its_certificate(tmp_path):
    one, other = (make_certificate(tmp_path / name, host="localhost") for name in "ab")
    with pytest.raises(InputError, match="its own private key"):
        Certificate(chain=one.chain, key=other.key).server_context()


def test_health_follows_the_connection():
    port, states = free_port(), health_pb2.HealthCheckResponse
    with (
        health_endpoint(port) as set_connected,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):

        def status(service):
            request = health_pb2.HealthCheckRequest(service=service)
            return health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status

        assert (status(""), status(CONNECTED)) == (states.SERVING, states.NOT_SERVING)
        set_connected(True)
        assert status(CONNECTED) == states.SERVING
        with pytest.raises(InputError, match="in use"), health_endpoint(port):
            pass
