"""The files that tests/net/make-certificates writes, as flags and variables."""

import subprocess

from harness.cluster import ROOT


class Certificates:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([ROOT / "tests/net/make-certificates", folder], check=True)

    def server_flags(self, identity=None, ca=None):
        files = self._files(identity, ca)
        return [word for kind, path in files.items() for word in (f"--tls-{kind}", path)]

    def client_env(self, identity=None, ca=None):
        files = self._files(identity, ca)
        return {f"THINWIRE_TLS_{kind.upper()}": path for kind, path in files.items()}

    def _files(self, identity, ca):
        files = {"ca": self.folder / f"{ca}.pem"} if ca else {}
        if identity:
            files["cert"] = self.folder / f"{identity}.pem"
            files["key"] = self.folder / f"{identity}.key"
        return files
