"""Reads what `thinwire-server --metrics` serves."""

import json
import re
import time
import urllib.request

from harness.process import DEADLINE_S

METRICS = ("--metrics", "127.0.0.1:0")


def http_get(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=DEADLINE_S) as response:
        return response.read().decode()


def metrics_address(server):
    assert server.address
    return server.wait_for(r"metrics on http://(\S+)/metrics\n")[1]


class Page:
    """A server's metrics, as they are now."""

    def __init__(self, server):
        time.sleep(0.3)  # a younger page may be served again
        self.text = http_get(f"http://{metrics_address(server)}/metrics")
        self.samples = []
        for line in self.text.split("\n")[:-1]:
            if not line.startswith("# "):
                name, labels, value = re.fullmatch(r"(\w+)(?:\{(.*)\})? (\S+)", line).groups()
                pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\["\\n])*")', labels or "")
                labels = {key: json.loads(text, strict=False) for key, text in pairs}
                self.samples.append((name.removeprefix("thinwire_"), labels, float(value)))

    def values(self, name, **labels):
        wanted = {(key, str(value)) for key, value in labels.items()}
        return [v for n, have, v in self.samples if n == name and wanted <= set(have.items())]

    def value(self, name, **labels):
        (value,) = self.values(name, **labels)
        return value
