import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from meshctl.report import metrics, metrics_follower, metrics_server
from meshctl.store import events as ev
from meshctl.store import runfolder
from tests.report import journals
from tests.site import PROGRAMS, ROOT, eventually

MANUAL = (ROOT / "docs" / "metrics.md").read_text()
ODD_NAME = 'a "b"\\\n\u00e9'  # which resuming.py gives to `progress`


def get(url):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, timeout=30) as response:
        return response.read().decode()


def samples(text):
    """By the name without its prefix, or by that and the value of the label besides `run`."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name = sample.name.removeprefix("meshctl_")
            others = [value for label, value in sample.labels.items() if label != "run"]
            found[(name, *others) if others else name] = sample.value
    return found


def samples_of(summary):
    return samples(metrics.of(summary).as_text().decode())


def scrape_until(url, key, holds=bool):
    def scrape():
        found = samples(get(url))
        return key in found and holds(found[key]) and found

    return eventually(scrape, key)


def train(site):
    shutil.copy(PROGRAMS / "resuming.py", site.folder)
    site.cli("up", site.config(trainer={"command": "python resuming.py"}), "--detach")


def serve(site, *args):
    server = site.start_cli("metrics", *args)
    return server, re.fullmatch(r"listening on (\S+)\n", server.stderr.readline())[1]


@pytest.fixture
def stored(local):
    shutil.copytree(ROOT / "tests" / "stored" / "1", local.home)
    return local


def test_what_is_unknown_is_absent():
    events = [ev.JobStarted("1", ["a"], time=1), ev.ReplicaStarting(0, 0, time=9)]
    stale = journals.paces_of(1, 8, slow={0})
    found = samples_of(journals.summary_of(events, stale, state="unknown"))
    names = {key if isinstance(key, str) else key[0] for key in found}
    assert names == {
        "run_info",
        "run_state",
        "restarts_total",
        "failures_total",
        "explained_failures_total",
        "alarms_total",
        "host_time_seconds",
    }
    assert not {("host_time_seconds", "productive"), ("host_time_seconds", "redone")} & set(found)


def test_slow_hosts_are_named_in_a_few_series():
    def slow_hosts(slow):
        found = samples_of(journals.long_run(1, 16384, 3600, 0, slow=slow, step_seconds=2))
        assert len(found) < 60 and found["median_busy_seconds"] == pytest.approx(1.4, abs=0.02)
        return [key[1] for key in found if key[0] == "slow_host_busy_seconds"]

    assert slow_hosts({}) == []
    assert slow_hosts({800, 801}) == ["gpu0100"]
    assert len(slow_hosts(range(1000))) == 8


def test_the_manual_lists_every_metric():
    rows = re.findall(r"(?m)^\| `(meshctl_\w+)` \| (?:`(\w+)` )?\|", MANUAL)
    assert rows == [(name, meaning.label) for name, meaning in metrics.METRICS.items()]


def test_addresses():
    assert metrics_server.parse_address("9400") == ("127.0.0.1", 9400)
    assert metrics_server.parse_address(":9400") == ("0.0.0.0", 9400)
    assert metrics_server.parse_address("login-1.site:0") == ("login-1.site", 0)
    assert metrics_server.parse_address("[::1]:9400") == ("::1", 9400)


@pytest.mark.parametrize("address", ["", "localhost", "65536", "::1:9400", "http://localhost:1"])
def test_a_bad_address_names_the_fix(local, address):
    assert "write PORT, :PORT" in local.cli("metrics", "--listen", address, status=2).stderr


def test_a_busy_port_names_the_fix(stored):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = stored.cli("metrics", "--listen", taken.getsockname()[1], status=2)
    assert "choose another port" in done.stderr


def test_only_this_command_imports_the_library(stored):
    def imports(command):
        return stored.run(stored.python, "-X", "importtime", "-m", "meshctl", command).stderr

    assert "prometheus_client" in imports("metrics")
    assert "prometheus_client" not in imports("report")


def test_a_server_follows_a_name_through_failures_ends_and_a_missing_disk(local):
    local.write("no-checkpoints", "")
    train(local)
    server, url = serve(local, "mesh", "--listen", "0")
    assert url.startswith("http://127.0.0.1:")
    found = scrape_until(url, "step", lambda step: step > 20)
    assert found["run_state", "running"] == found["hosts", "placed"] == 1
    assert found["progress_value", ODD_NAME] == 7 and math.isnan(found["progress_value", "norm"])
    assert found["lost_steps"] == found["stalled"] == 0

    local.cli("inject", "mesh", "kill", "--replica", "0")
    found = scrape_until(url, "lost_steps")
    assert found["restarts_total"] == found["failures_total", "signal"] == 1
    assert found["host_time_seconds", "redone"] > 0

    os.kill(local.status()["supervisor"]["pid"], signal.SIGKILL)
    scrape_until(url, ("failures_total", "supervisor"))
    local.write("stop", "")
    found = scrape_until(url, ("run_state", "succeeded"))
    assert "step_duration_seconds" not in found and 0 < found["goodput_ratio"] < 1
    assert found["step"] == samples(local.cli("metrics").stdout)["step"]

    away = local.home.rename(local.folder / "away")
    assert "step" not in scrape_until(url, ("run_state", "unknown"))
    assert "there are no runs" in server.stderr.readline()
    away.rename(local.home)

    train(local)
    assert scrape_until(url, ("run_info", local.status()["id"]))["restarts_total"] == 0


def test_scrapes_share_one_reading_and_outlast_a_disk_that_hangs(stored, monkeypatch):
    folder, readings, disk_answers = runfolder.find("demo"), [], threading.Event()

    def find(name):
        readings.append(name)
        disk_answers.wait()
        return folder

    run = metrics_follower.NewestRun("demo", pytest.fail)
    monkeypatch.setattr(runfolder, "find", find)
    monkeypatch.setattr(metrics_follower, "_WAIT_SECONDS", 0.1)
    with metrics_server.listen("0", run) as server, ThreadPoolExecutor(101) as pool:
        pool.submit(server.serve_forever, 0.01)
        try:
            answers = list(pool.map(get, [server.url] * 100))
            assert all(samples(answer)["run_state", "unknown"] for answer in answers)
            assert readings == ["demo"]
            disk_answers.set()
            scrape_until(server.url, ("run_info", folder.id))
        finally:
            server.shutdown()


def start_prometheus(site, target):
    """With the manual's scrape config and rules. Returns a function that calls its API."""
    config, rules = re.findall(r"(?ms)^```yml\n(.*?)^```", MANUAL)
    config = yaml.safe_load(config) | {"rule_files": [str(site.write("rules.yml", rules))]}
    config["scrape_configs"][0] |= {
        "scrape_interval": "1s",
        "static_configs": [{"targets": [target]}],
    }
    site.write("prometheus.yml", yaml.safe_dump(config))
    flags = "--config.file=prometheus.yml --storage.tsdb.path=tsdb --web.listen-address=127.0.0.1:0"
    log = ""
    for line in site.start("prometheus", *flags.split()).stderr:
        log += line
        if "ready to receive" in line:
            break
    assert "ready to receive" in log, log
    address = re.search(r'"Listening on".* address=(\S+)', log)[1]

    def query(expression):
        arguments = urllib.parse.urlencode({"query": expression})
        return json.loads(get(f"http://{address}/api/v1/query?{arguments}"))["data"]["result"]

    return query


@pytest.mark.slow
def test_prometheus_scrapes_a_live_run_and_takes_the_dashboards_queries(local, needs):
    needs(not (shutil.which("prometheus") and shutil.which("promtool")) and "no Prometheus")
    train(local)
    _, url = serve(local, "mesh", "--listen", "127.0.0.1:0")
    query = start_prometheus(local, urllib.parse.urlsplit(url).netloc)
    first = float(eventually(lambda: query("meshctl_step"), "a scrape")[0]["value"][1])
    eventually(lambda: query(f"meshctl_step > {first}"), "a later step")
    assert ODD_NAME in [each["metric"]["name"] for each in query("meshctl_progress_value")]

    modelled = metrics.of(journals.long_run(1, 16, 3600, 1, slow={0}, step_seconds=2))
    every_metric = modelled.as_text().decode()
    assert re.findall(r"# TYPE (\w+)", every_metric) == list(metrics.METRICS)
    for text in (get(url), local.cli("metrics").stdout, every_metric):
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)

    dashboard = (ROOT / "configs" / "grafana.json").read_text()
    assert set(re.findall(r"meshctl_\w+", dashboard + MANUAL)) <= set(metrics.METRICS)
    for panel in json.loads(dashboard)["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$run", "mesh")
            assert query(expression) or "busy" in expression, expression  # which takes torch
