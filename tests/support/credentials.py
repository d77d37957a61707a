"""Token files and certificates for tests."""

import subprocess


def token_of(name):
    return f"secret-of-{name}-0123456789"


def write_tokens(path, **rights):
    """Replaces the file in one step. Gives the daemon's flag."""
    lines = [f"{name} {token_of(name)} {granted}\n" for name, granted in rights.items()]
    path.with_suffix(".new").write_text("".join(lines))
    path.with_suffix(".new").replace(path)
    return f"--tokens={path}"


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.cert, self._key = self._make("ca")

    def issue(self, name, hosts="DNS:localhost,IP:127.0.0.1"):
        """Gives the paths of a certificate and its key."""
        return self._make(
            name,
            *("-CA", self.cert, "-CAkey", self._key),
            *("-addext", f"subjectAltName={hosts}", "-addext", "basicConstraints=CA:FALSE"),
        )

    def server_flags(self):
        cert, key = self.issue("server")
        return f"--tls-cert={cert}", f"--tls-key={key}"

    def _make(self, name, *options):
        cert, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        kind = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"
        names = "-subj", f"/CN={self.folder.name} {name}", "-keyout", key, "-out", cert
        subprocess.run(
            ["openssl", "req", "-x509", *kind, *names, *options], check=True, capture_output=True
        )
        return cert, key
