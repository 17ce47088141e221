"""Certificates for the tests of TLS."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def save_certificate(stem, days=(-1, 1), host="127.0.0.1"):
    """A self-signed certificate, and its key. It is valid between the two `days` from now."""
    key, name = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string(f"CN={stem.name}"),
    )
    start, end = (datetime.now(UTC) + timedelta(days=each) for each in days)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ip_address(host))])
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem, paths = serialization.Encoding.PEM, (stem.with_suffix(".crt"), stem.with_suffix(".key"))
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths
