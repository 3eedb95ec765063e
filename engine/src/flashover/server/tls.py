"""HTTPS."""

import ssl
from os.path import expanduser

from flashover.checkpoint.files import read_small
from flashover.spec.errors import SettingsError
from flashover.spec.settings import ServerSettings


def tls_context(http: ServerSettings) -> ssl.SSLContext | None:
    """Return None for plain HTTP."""
    if not http.ssl_certfile:
        return None
    for path, kind in (http.ssl_certfile, "certificate"), (http.ssl_keyfile, "key"), (http.ssl_ca_certs, "CA"):
        if path:
            read_small(path, f"{kind} file")  # OpenSSL does not say which file it cannot open
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(http.ssl_cert_reqs)
    key = http.ssl_keyfile and expanduser(http.ssl_keyfile)
    remedy = "--ssl-certfile must be a certificate in PEM, and --ssl-keyfile its private key, without a password"
    try:
        context.load_cert_chain(expanduser(http.ssl_certfile), key, password="")  # or it would ask at the terminal
        remedy = "--ssl-ca-certs must hold certificates in PEM"
        if http.ssl_ca_certs:
            context.load_verify_locations(expanduser(http.ssl_ca_certs))
        remedy = "--ssl-ciphers must name a cipher that OpenSSL has"
        if http.ssl_ciphers:
            context.set_ciphers(http.ssl_ciphers)
    except OSError as error:
        raise SettingsError(f"HTTPS cannot be set up ({error}). {remedy}.") from None
    return context
