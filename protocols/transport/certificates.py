"""TLS certificates: the coordinator's own, or its institution's."""

import ipaddress
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from protocols.disk.atomic import write_private
from protocols.errors import InputError
from protocols.study.cards import private_pem
from protocols.transport.terms import client_context

LIFETIME = timedelta(days=5 * 365)
SUBJECT = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedpate coordinator")])


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """The PEM files that a TLS server needs."""

    chain: Path
    key: Path

    def server_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.chain, self.key, password="")
        except OSError as error:
            raise InputError(
                f"Cannot serve TLS with {self.chain} and {self.key} ({error}). Give a PEM "
                "certificate chain and its own private key, without a passphrase."
            ) from error
        return context

    def check(self, *, host: str, authority: str | None) -> None:
        """Shake hands in memory as a hospital would, and say why it would fail."""
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        server = self.server_context().wrap_bio(to_server, to_client, server_side=True)
        client = client_context(authority).wrap_bio(to_client, to_server, server_hostname=host)
        for side in (client, server, client):
            try:
                side.do_handshake()
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLCertVerificationError as error:
                raise InputError(
                    f"Hospitals would not accept {self.chain} for {host} "
                    f"({error.verify_message}). Give a current certificate for that name, with "
                    "its chain, from the authority that the study names."
                ) from error


def make_certificate(folder: Path, *, host: str) -> Certificate:
    """Write a self-signed certificate for `host`. It can vouch for no other name."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(SUBJECT)
        .issuer_name(SUBJECT)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([_name(host)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    files = certificate_in(folder)
    write_private(files.key, private_pem(key))
    write_private(files.chain, certificate.public_bytes(serialization.Encoding.PEM))
    return files


def certificate_in(folder: Path) -> Certificate:
    """Where `make_certificate` writes."""
    return Certificate(chain=folder / "certificate.pem", key=folder / "key.pem")


def is_institutional(authority: str | None) -> bool:
    """Whether a study trusts something other than a certificate from `make_certificate`."""
    try:
        return x509.load_pem_x509_certificate((authority or "").encode()).subject != SUBJECT
    except ValueError:
        return True


def read_authority(path: Path) -> str:
    """Only the certificates in a PEM file, so that a key beside them is never published."""
    try:
        certificates = x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} holds no PEM certificate.") from None
    return "".join(each.public_bytes(serialization.Encoding.PEM).decode() for each in certificates)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
