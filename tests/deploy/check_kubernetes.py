"""deploy/kubernetes against a real control plane. `make test-kubernetes` runs this."""

import json
import secrets
import shutil
import subprocess

import pytest
from kubelet import Kubelet, api

from harness import BUILD, ROOT, wait_until

FOLDERS = ["base", *(f"overlays/{p.name}" for p in (ROOT / "deploy/kubernetes/overlays").iterdir())]


def kubectl(*arguments):
    return subprocess.run(["kubectl", *arguments], capture_output=True, text=True, check=False)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("image")
    prefix.chmod(0o755)
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True)
    shutil.copytree(ROOT / "python", prefix / "python")
    return prefix


@pytest.fixture(scope="module", autouse=True)
def machines():
    """Records only, but the scheduler counts their resources."""
    capacity = {"cpu": "256", "memory": "4Ti", "pods": "99", "nvidia.com/gpu": "16"}
    for name in ("a", "b", "c"):
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        api("/api/v1/nodes", "POST", {"metadata": metadata, "status": {"capacity": capacity}})
        api(f"/api/v1/nodes/{name}", "PATCH", {"spec": {"taints": None}})


class Deployment:
    """A copy of deploy/kubernetes, prepared as its user would, in a namespace of its own."""

    def __init__(self, cluster, image):
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.files = cluster.folder / "kubernetes"
        self.kubelet = Kubelet(cluster, self.namespace, image)
        ignore = shutil.ignore_patterns("certificates")
        shutil.copytree(ROOT / "deploy/kubernetes", self.files, ignore=ignore)
        (self.files / "base/token").write_text(secrets.token_hex(32) + "\n")
        subprocess.run([self.files / "overlays/mtls/make-certificates", self.namespace], check=True)

    def apply(self, folder):
        top = {"namespace": self.namespace, "resources": [folder]}
        (self.files / "kustomization.yaml").write_text(json.dumps(top))
        return kubectl("apply", "-k", self.files, "--validate=strict", "--warnings-as-errors")

    def get(self, group, what):
        return api(f"/apis/{group}/v1/namespaces/{self.namespace}/{what}")

    def shards(self):
        return self.get("apps", "statefulsets/thinwire-server")["spec"]["replicas"]

    def start(self, folder):
        result = self.apply(folder)
        assert result.returncode == 0, result.stderr
        for shard in range(self.shards()):
            volume = {
                "capacity": {"storage": "1Ti"},
                "accessModes": ["ReadWriteOnce"],
                "hostPath": {"path": "/unused"},
                "claimRef": {"namespace": self.namespace, "name": f"state-thinwire-server-{shard}"},
            }
            name = f"{self.namespace}-{shard}"
            api("/api/v1/persistentvolumes", "POST", {"metadata": {"name": name}, "spec": volume})

    def finish(self):
        """Waits for the Job, and returns what each worker printed, by rank."""

        def ended():
            status = self.get("batch", "jobs/thinwire-worker")["status"]
            assert status.get("failed", 0) <= 1, "more Pods failed than were killed"
            return "completionTime" in status

        self.kubelet.run_until(ended, "the Job to complete")
        outputs = [c.process.stdout for c in self.kubelet.named("thinwire-worker")]
        results = [json.loads(line) for output in outputs for line in output.splitlines()]
        return sorted(results, key=lambda result: result["rank"])


@pytest.fixture
def deployment(cluster, image):
    return Deployment(cluster, image)


@pytest.mark.parametrize("folder", sorted(FOLDERS))
def test_it_applies_strictly_and_its_pods_are_admitted(deployment, folder):
    deployment.start(folder)

    def placed():
        pods = api(f"{deployment.kubelet.root}/pods")["items"]
        return sum("nodeName" in pod["spec"] for pod in pods) == 4

    wait_until(placed, "2 servers and 2 worker Pods to be scheduled")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("podManagementPolicy", "podManagmentPolicy", "unknown field"),
    ],
)
def test_a_mistake_would_be_refused(deployment, old, new, complaint):
    edit(deployment.files / "base/servers.yaml", old, new)
    result = deployment.apply("base")
    assert result.returncode != 0
    assert complaint in result.stderr


def train_through_two_kills(deployment, workers, steps):
    kubelet = deployment.kubelet
    shards = deployment.shards()

    def kill_when_training(pod, victim):
        kubelet.named(pod)[-1].process.wait_for(r"step [1-9]\d*/")
        kubelet.kill(kubelet.named(victim)[0])

    def started(worker_pods):
        names = kubelet.hosts.read_text().count("thinwire-server-")
        return names == shards and len(kubelet.named("thinwire-worker")) == worker_pods

    pods = deployment.get("batch", "jobs/thinwire-worker")["spec"]["completions"]
    kubelet.run_until(lambda: started(pods), "all Pods")
    kill_when_training("thinwire-worker-1", victim="thinwire-worker-1")
    kubelet.run_until(lambda: started(pods + 1), "a new worker Pod")
    kill_when_training("thinwire-worker-1", victim="thinwire-server-1")
    results = deployment.finish()

    # Nobody finished before the kills, and no other Pod was lost to them.
    assert [c.reported for c in kubelet.named("thinwire-worker-1")] == ["Failed", "Succeeded"]
    assert [c.reported for c in kubelet.named("thinwire-worker-0")] == ["Succeeded"]
    assert [c.reported for c in kubelet.named("thinwire-server-1")] == ["Failed", "Running"]
    assert [result["rank"] for result in results] == list(range(workers))
    assert {result["steps"] for result in results} == {steps}
    assert min(result["accuracy"] for result in results) > 0.8
    return results


def test_the_base_trains_through_kills_with_the_counts_of_job_env(deployment):
    edit(deployment.files / "base/job.env", "WORKER_PODS=2\nSHARDS=2", "WORKER_PODS=3\nSHARDS=3")
    deployment.start("base")
    results = train_through_two_kills(deployment, workers=3, steps=3 * 60000 // (3 * 64))
    assert len({result["params_hash"] for result in results}) == 1

    def budget():
        status = deployment.get("policy", "poddisruptionbudgets/thinwire-server")["status"]
        return (status["currentHealthy"], status["disruptionsAllowed"]) == (3, 1)

    deployment.kubelet.run_until(budget, "3 ready servers, of which 1 may be evicted", timeout=60)
    pods = api(f"{deployment.kubelet.root}/pods")["items"]
    assert len({p["spec"]["nodeName"] for p in pods if "server" in p["metadata"]["name"]}) == 3


def test_the_gpu_overlay_on_mutual_tls_trains_in_nodes(deployment):
    """Overlays stack. The one change is the device, as no GPU is assumed."""
    gpu = deployment.files / "overlays/gpu"
    edit(gpu / "kustomization.yaml", "../../base", "../mtls")
    edit(gpu / "kustomization.yaml", "--device=cuda", "--device=cpu")
    edit(gpu / "workers.yaml", '&gpus "4"', '&gpus "2"')
    deployment.start("overlays/gpu")
    results = train_through_two_kills(deployment, workers=4, steps=3 * 60000 // (4 * 64))
    assert len({result["params_hash"] for result in results}) == 1

    server = deployment.kubelet.named("thinwire-server-0")[0]
    token = (deployment.files / "base/token").read_text()
    plain = deployment.kubelet.cluster.start(
        "thinwire", "status", "--servers", f"{server.ip}:7878", env={"THINWIRE_TOKEN": token}
    )
    assert "TLS" in plain.failure()


def test_the_pytorch_overlay_trains_through_kills(deployment):
    deployment.start("overlays/pytorch")
    results = train_through_two_kills(deployment, workers=2, steps=400)
    assert results[0]["accuracy"] == results[1]["accuracy"]
