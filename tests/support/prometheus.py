"""A real Prometheus on loopback."""

import contextlib
import json
import urllib.parse
import urllib.request

from tests.support.programs import background, free_port, require
from tests.support.waiting import eventually


class Prometheus:
    def __init__(self, url):
        self.url = url

    def query(self, promql, **parameters):
        """[(labels, value)]"""
        data = urllib.parse.urlencode({"query": promql, **parameters}).encode()
        with urllib.request.urlopen(f"{self.url}/api/v1/query", data, timeout=60) as response:
            result = json.load(response)["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in result]

    def by(self, labels, promql):
        """{label values: sum}"""
        rows = self.query(f"sum by ({', '.join(labels)}) ({promql})")
        return {tuple(metric.get(each, "") for each in labels): value for metric, value in rows}


def scrape_job(*ports, interval="500ms", **more):
    targets = [f"127.0.0.1:{port}" for port in ports]
    job = {"job_name": "gputally", "scrape_interval": interval, "honor_labels": True}
    return job | {"static_configs": [{"targets": targets}]} | more


@contextlib.contextmanager
def prometheus(directory, *jobs, flags=(), **config):
    """Its data is in `directory`/data, which may be filled beforehand."""
    require("prometheus")
    directory.mkdir(exist_ok=True)
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": jobs, **config}))
    address = f"127.0.0.1:{free_port()}"
    command = [
        "prometheus",
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/data",
        "--storage.tsdb.retention.time=20y",
        f"--web.listen-address={address}",
        *flags,
    ]
    with background(command, directory / "prometheus.log"):
        eventually(lambda: urllib.request.urlopen(f"http://{address}/-/ready", timeout=5).close())
        yield Prometheus(f"http://{address}")
