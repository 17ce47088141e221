"""Reads certificates and private keys as people save them, and writes them out as clean PEM.

gRPC and OpenSSL each accept only some of the forms, and gRPC never says what is wrong. A file may
be PEM in any Unicode encoding, with text between its blocks and any line ends or indentation, or it
may be DER.
"""

import base64
import re
import ssl
from datetime import UTC, datetime
from typing import NamedTuple

from nanoserve.common.config.files import decode_text
from nanoserve.common.errors import NanoserveError, Reason, first_line, invalid_setting

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END \1-----", re.DOTALL)
# A file that has been through JSON or an environment variable has \n for its line ends.
_SPACE = re.compile(r"\s|\\[nr]")
_DER_STARTS = b"\x30\x82", b"\x30\x81", b"\x30\x77", b"\x30\x2e"
_CURVES = "secp256r1", "secp384r1", "secp521r1"  # those that gRPC has


class CertifiedKey(NamedTuple):
    """A private key and its certificate chain, in PEM."""

    key: bytes
    chain: bytes
    expires_at: datetime


def read_authorities(data: bytes, name: str) -> bytes:
    """Returns a file's certificates. `name` says in an error which file it is."""
    pem = _to_pem(_certificates(data, name))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except ssl.SSLError as error:
        raise invalid_setting(f"{name} has a damaged certificate: {first_line(error)}") from None
    return pem


def read_certified_key(
    chain_data: bytes, chain_name: str, key_data: bytes, key_name: str
) -> CertifiedKey:
    """Raises unless the chain has a certificate for the key, and that one is valid now."""
    from cryptography import x509  # slow to import, and rarely needed
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

    chain = _certificates(chain_data, chain_name)
    try:
        certificates = [x509.load_der_x509_certificate(each) for each in chain]
        public_keys: list[object] = [each.public_key() for each in certificates]
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise invalid_setting(f"{chain_name} has a damaged certificate") from None
    try:
        key = serialization.load_der_private_key(_private_key(key_data, key_name), password=None)
    except TypeError:
        raise _is_encrypted(key_name) from None
    except (ValueError, UnsupportedAlgorithm):
        raise invalid_setting(f"{key_name} has no private key that can be read") from None
    is_usual_curve = isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES
    if not (is_usual_curve or isinstance(key, rsa.RSAPrivateKey | ed25519.Ed25519PrivateKey)):
        raise invalid_setting(f"{key_name} must be an RSA, P-256, P-384, P-521 or Ed25519 key")
    if key.public_key() not in public_keys:
        raise invalid_setting(f"{key_name} is not the key of any certificate in {chain_name}")

    # TLS wants the key's own certificate first, and some authorities send theirs the other way.
    index = public_keys.index(key.public_key())
    own = certificates[index]
    _check_dates(chain_name, own.not_valid_before_utc, own.not_valid_after_utc)
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    rest = [*reversed(chain[:index]), *chain[index + 1 :]]
    return CertifiedKey(key_pem, _to_pem([chain[index], *rest]), own.not_valid_after_utc)


def _check_dates(name: str, start: datetime, end: datetime) -> None:
    now = datetime.now(UTC)
    if now > end:
        raise invalid_setting(f"{name} expired on {end:%Y-%m-%d at %H:%M:%S} UTC")
    if now < start:
        message = f"{name} is not valid until {start:%Y-%m-%d at %H:%M:%S} UTC"
        wait_seconds = (start - now).total_seconds()
        raise NanoserveError(Reason.INVALID_SETTING, message, retry_after=wait_seconds)


def _certificates(data: bytes, name: str) -> list[bytes]:
    """Returns each certificate in DER."""
    if _is_der(data):
        return [data]
    found = []
    for label, body in _blocks(data, name):
        if label in ("CERTIFICATE", "X509 CERTIFICATE", "TRUSTED CERTIFICATE"):
            der = _decode(body, name)
            # OpenSSL appends its trust settings to a TRUSTED CERTIFICATE.
            has_long_length = der[1:2] == b"\x82"
            found.append(der[: 4 + int.from_bytes(der[2:4])] if has_long_length else der)
    if not found:
        raise invalid_setting(f"{name} has no certificate: no line -----BEGIN CERTIFICATE-----")
    return found


def _private_key(data: bytes, name: str) -> bytes:
    """Returns the first private key in DER."""
    if _is_der(data):
        return data
    for label, body in _blocks(data, name):
        if "ENCRYPTED" in label or "Proc-Type: 4,ENCRYPTED" in body:
            raise _is_encrypted(name)
        if label.endswith("PRIVATE KEY"):
            return _decode(body, name)
    raise invalid_setting(f"{name} has no private key: no line -----BEGIN PRIVATE KEY-----")


def _is_encrypted(name: str) -> NanoserveError:
    return invalid_setting(f"{name} needs a passphrase; remove that with `openssl pkey`")


def _is_der(data: bytes) -> bool:
    return data.startswith(_DER_STARTS) and b"-----BEGIN" not in data


def _blocks(data: bytes, name: str) -> list[tuple[str, str]]:
    try:
        text = decode_text(data)
    except UnicodeError:
        text = data.decode("latin-1")  # only the comments between blocks are not ASCII
    blocks = _BLOCK.findall(text)
    # A chain that is cut short would still work for some clients, and fail for the rest.
    if len(blocks) != text.count("-----BEGIN"):
        raise invalid_setting(f"{name} is incomplete: a BEGIN line has no END line")
    return blocks


def _decode(body: str, name: str) -> bytes:
    try:
        return base64.b64decode(_SPACE.sub("", body), validate=True)
    except ValueError:
        raise invalid_setting(f"{name} is damaged: a block is not valid base64") from None


def _to_pem(certificates: list[bytes]) -> bytes:
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates)).encode()
