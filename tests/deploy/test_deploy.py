"""Quick checks of deploy/. check_kubernetes.py has those that need a control plane."""

import re
import signal

import pytest
import yaml

from harness import BIN, ROOT, wait_until

DEPLOY = ROOT / "deploy"
BASE = DEPLOY / "kubernetes/base"
OVERLAYS = DEPLOY / "kubernetes/overlays"


def find(path, kind):
    (document,) = (d for d in yaml.safe_load_all(path.read_text()) if d["kind"] == kind)
    return document


def pod_of(path, kind):
    return find(path, kind)["spec"]["template"]["spec"]


def test_servers_have_names_before_they_are_ready():
    service = find(BASE / "servers.yaml", "Service")
    servers = find(BASE / "servers.yaml", "StatefulSet")["spec"]
    assert service["spec"]["publishNotReadyAddresses"] is True
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == servers["template"]["metadata"]["labels"]
    assert service["metadata"]["name"] == servers["serviceName"]


def test_the_network_policy_lets_workers_reach_servers_and_nothing_reach_workers():
    servers = find(BASE / "servers.yaml", "StatefulSet")["spec"]["template"]
    workers = find(BASE / "workers.yaml", "Job")["spec"]["template"]
    policies = [d["spec"] for d in yaml.safe_load_all((BASE / "network-policy.yaml").read_text())]

    def selects(rule, pod):
        labels = rule.get("podSelector", {}).get("matchLabels")
        return bool(labels) and labels.items() <= pod["metadata"]["labels"].items()

    (for_workers,) = (policy for policy in policies if selects(policy, workers))
    assert (for_workers["policyTypes"], for_workers.get("ingress")) == (["Ingress"], None)
    (for_servers,) = (policy for policy in policies if selects(policy, servers))
    (rule,) = (r for r in for_servers["ingress"] if any(selects(f, workers) for f in r["from"]))
    (container,) = servers["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert f"--listen=0.0.0.0:{ports[rule['ports'][0]['port']]}" in container["args"]


@pytest.mark.parametrize("overlay", ["gpu", "pytorch"])
def test_dev_shm_is_a_memory_volume(overlay):
    pod = pod_of(OVERLAYS / overlay / "workers.yaml", "Job")
    mounts = {m["mountPath"]: m["name"] for m in pod["containers"][0]["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


def test_the_programs_know_every_flag_that_the_manifests_use(cluster):
    used = set()
    for path in DEPLOY.glob("kubernetes/**/*.yaml"):
        used |= set(re.findall(r"(?:- |value: )(--[a-z-]+)", path.read_text()))
    programs = ("thinwire-server", "thinwire-worker")
    manuals = "".join(cluster.start(BIN / name, "--help").output() for name in programs)
    assert {"--state-dir", "--device", "--tls-ca"} <= used
    assert used <= set(re.findall(r"--[a-z-]+", manuals))


def test_images_are_tagged_with_the_version():
    version = re.search(r"thinwire VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    files = [*DEPLOY.glob("kubernetes/**/*.yaml"), *DEPLOY.glob("docker/*.Dockerfile")]
    text = "".join(path.read_text() for path in files)
    assert set(re.findall(r"(?:newTag: |\bthinwire[a-z-]*:)(\d[\d.]*)", text)) == {version}


def start_workers(cluster, script):
    env = {"SHARDS": 2, "WORKER_PODS": 3, "WORKERS_PER_POD": 2, "JOB_COMPLETION_INDEX": 2}
    env["POD_NAMESPACE"] = "lab"
    return cluster.start(BASE / "start-workers", "bash", "-c", script, env=env, cwd=cluster.folder)


def test_each_worker_of_a_pod_is_told_its_place(cluster):
    pod = start_workers(
        cluster, 'echo "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $THINWIRE_SERVERS"'
    )
    servers = ",".join(f"thinwire-server-{i}.thinwire-server.lab.svc:7878" for i in range(2))
    assert sorted(pod.output().splitlines()) == [f"4/6 0/2 {servers}", f"5/6 1/2 {servers}"]


@pytest.mark.parametrize(("ending", "status"), [("exit 2", 2), ("kill -9 $$", 137)])
def test_a_worker_that_fails_ends_its_pod(cluster, ending, status):
    pod = start_workers(cluster, f'[ "$LOCAL_RANK" = 0 ] && exec sleep 600; {ending}')
    assert pod.wait() == status


def test_a_pod_passes_on_the_signal_to_stop(cluster):
    pod = start_workers(
        cluster, "trap 'echo stopped; exit' TERM; echo ready; while :; do sleep 0.05; done"
    )
    wait_until(lambda: pod.stdout.count("ready") == 2, "both workers")
    pod.send_signal(signal.SIGTERM)
    assert pod.wait() == 143
    assert pod.stdout.count("stopped") == 2
