"""Certificates and keys, as the bytes of their files."""

import datetime
import ipaddress
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedlab.base.errors import InputError

AUTHORITY_DAYS = 3650
CERTIFICATE_DAYS = 825
_PLAIN = serialization.NoEncryption()
_MAX_PUBLIC_BYTES = 1 << 16


@dataclass(frozen=True)
class Certified:
    certificate: bytes
    key: bytes


def new_authority() -> Certified:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("fedlab certificate authority")
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _builder(name, name, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )
    return Certified(certificate.public_bytes(Encoding.PEM), _pkcs8(key))


def new_certificate(authority: Certified, hosts: Iterable[str]) -> Certified:
    signer = serialization.load_pem_private_key(authority.key, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    issuer = x509.load_pem_x509_certificate(authority.certificate).subject
    key = ec.generate_private_key(ec.SECP256R1())
    names = [_alternative_name(host) for host in dict.fromkeys(hosts)]
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = (
        _builder(_name("fedlab server"), issuer, key, CERTIFICATE_DAYS)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(signer, hashes.SHA256())
    )
    return Certified(certificate.public_bytes(Encoding.PEM), _pkcs8(key))


def days_left(certificate: bytes) -> int:
    ends = x509.load_pem_x509_certificate(certificate).not_valid_after_utc
    return (ends - datetime.datetime.now(datetime.UTC)).days


def covers(certificate: bytes, host: str) -> bool:
    extensions = x509.load_pem_x509_certificate(certificate).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return _alternative_name(host) in list(names)


@dataclass(frozen=True)
class PublicKeys:
    node_key: str
    """OpenSSH ECDSA, with which a node proves itself to the SuperLink."""
    identity_key: str
    """Raw X25519 in hex, which the other sites pin."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                found = cls(**json.loads(file.read(_MAX_PUBLIC_BYTES)))
            key = serialization.load_ssh_public_key(found.node_key.encode())
            if not isinstance(key, ec.EllipticCurvePublicKey):
                raise ValueError("Flower takes only ECDSA keys")
            identity = x25519.X25519PublicKey.from_public_bytes(bytes.fromhex(found.identity_key))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None
        except (ValueError, TypeError, AttributeError, RecursionError, UnsupportedAlgorithm):
            raise InputError(
                f"{path} is not the public.json that `fedlab deploy keys` writes."
            ) from None
        return cls(_openssh(key), identity.public_bytes_raw().hex())

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"

    @property
    def node_pem(self) -> bytes:
        """The form in which the SuperLink lists the key."""
        return public_pem(serialization.load_ssh_public_key(self.node_key.encode()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class PrivateKeys:
    node: ec.EllipticCurvePrivateKey
    identity: x25519.X25519PrivateKey

    @classmethod
    def generate(cls) -> Self:
        return cls(ec.generate_private_key(ec.SECP384R1()), x25519.X25519PrivateKey.generate())

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            node = serialization.load_ssh_private_key((folder / "node.key").read_bytes(), None)
            identity = serialization.load_pem_private_key(
                (folder / "identity.key").read_bytes(), None
            )
            if isinstance(node, ec.EllipticCurvePrivateKey) and isinstance(
                identity, x25519.X25519PrivateKey
            ):
                return cls(node, identity)
        except OSError as error:
            raise InputError(
                f"cannot read {error.filename}: {error.strerror}. A site that made its own keys "
                "puts node.key and identity.key into its kit."
            ) from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            pass
        raise InputError(f"node.key or identity.key in {folder} is damaged. Restore it.")

    def files(self) -> dict[str, bytes]:
        return {
            "node.key": self.node.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, _PLAIN),
            "identity.key": _pkcs8(self.identity),
        }

    @property
    def public(self) -> PublicKeys:
        identity = self.identity.public_key().public_bytes_raw().hex()
        return PublicKeys(_openssh(self.node.public_key()), identity)


def public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _openssh(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _pkcs8(key: ec.EllipticCurvePrivateKey | x25519.X25519PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, _PLAIN)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # for a site whose clock is behind
        not_valid_after=now + datetime.timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
