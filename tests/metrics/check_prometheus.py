"""`make test-prometheus`: a real Prometheus scrapes a running job and answers the dashboard."""

import json
import math
import re
import subprocess
import urllib.parse

from harness import ROOT, wait_until
from harness.metrics import METRICS, Page, http_get, metrics_address

DASHBOARD = json.loads((ROOT / "deploy/grafana/thinwire.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
JOB = 'a "job"\\ with\nan odd name'


def test_every_query_of_the_dashboard_returns_data(cluster, tmp_path):
    servers = [cluster.server(*METRICS, "--state-dir", tmp_path / str(i)) for i in range(2)]
    model = ["--model", "synthetic:256x256,256x128,64", "--steps", 10**9]
    workers = cluster.workers(servers, 2, *model, "--job", JOB)

    scrape = {"targets": [metrics_address(server) for server in servers]}
    config = {
        "global": {"scrape_interval": "2s"},
        "scrape_configs": [{"job_name": "thinwire", "static_configs": [scrape]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = cluster.unused_address()
    cluster.start(
        "prometheus",
        f"--config.file={tmp_path / 'prometheus.yml'}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address={address}",
    ).wait_for("ready to receive web requests")

    def ask(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(http_get(url))["data"]

    def has_data(query):
        query = query.replace("$__rate_interval", "1m").replace('"$job_name"', json.dumps(JOB))
        values = [float(series["value"][1]) for series in ask("query", query=query)["result"]]
        return values and all(map(math.isfinite, values))

    for query in QUERIES:
        wait_until(lambda query=query: has_data(query), query)

    variable = DASHBOARD["templating"]["list"][1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    assert ask(f"label/{label}/values", **{"match[]": metric}) == [JOB]
    assert has_data('max(deriv(thinwire_step{job_name="$job_name"}[1m])) > 0')

    documented = (ROOT / "docs/metrics.md").read_text()
    for server in servers:
        text = Page(server).text
        subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
        assert all(f"`{name}`" in documented for name in re.findall(r"# TYPE (\w+)", text))
    assert [worker.status for worker in workers] == [None, None]
