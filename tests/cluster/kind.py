"""The back end of `make smoke`: a kind cluster on a Linux host with Docker, running the images that were built."""

import ipaddress
import json
import subprocess

from flashover_operator.api.values import Images
from tests.cluster.access import CARD, KIND_LABEL, OPERATOR, Access
from tools import cluster_programs

NAME = "flashover-smoke"


def run(*command, text=None):
    return subprocess.run(command, input=text, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Kind:
    def __init__(self, folder, stack):
        programs, kubeconfig = cluster_programs.ensure((*cluster_programs.CLIENTS, "kind")), folder / "kubeconfig"
        workers = [{"role": "worker", "labels": {KIND_LABEL: kind}} for kind in ("alpha", "beta", "beta")]
        config = {
            "kind": "Cluster",
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "nodes": [{"role": "control-plane"}, *workers],
        }
        kind, named = programs / "kind", ["--name", NAME, "--kubeconfig", kubeconfig]
        run(kind, "create", "cluster", *named, "--config", "-", "--wait", "5m", text=json.dumps(config))
        stack.callback(run, kind, "delete", "cluster", *named)
        run(kind, "load", "docker-image", "--name", NAME, Images().reference("operator"), Images().reference("cpu"))
        self.access = Access(kubeconfig, programs)
        self.access.run("kubectl", "wait", "nodes", "--all", "--for=condition=Ready", "--timeout=5m")
        for node in self.access.list("nodes"):
            if KIND_LABEL in node["metadata"]["labels"]:
                self.access.patch(
                    "nodes", None, f"{node['metadata']['name']}/status", {"status": {"capacity": {CARD: "1"}}}
                )
        network = json.loads(run("docker", "inspect", f"{NAME}-control-plane"))[0]["NetworkSettings"]["Networks"][
            "kind"
        ]
        self.host, self._node = str(ipaddress.IPv4Address(network["Gateway"])), network["IPAddress"]

    def kill(self, pod):
        crictl = ["docker", "exec", pod["spec"]["nodeName"], "crictl"]
        container = run(*crictl, "ps", "--quiet", "--label", f"io.kubernetes.pod.uid={pod['metadata']['uid']}")
        pid = json.loads(run(*crictl, "inspect", container))["info"]["pid"]
        run(*crictl[:3], "kill", "-KILL", str(pid))

    def lose(self, node):
        run("docker", "pause", node)

    def restore(self, node):
        run("docker", "unpause", node)

    def url(self, namespace, name):
        slices = self.access.list("endpointslices", namespace, {"kubernetes.io/service-name": name})
        ready = any(end["conditions"]["ready"] for each in slices for end in each["endpoints"] or [])
        port = self.access.get("services", namespace, name)["spec"]["ports"][0]["nodePort"]
        return f"http://{self._node}:{port}" if ready else None

    def logs(self):
        return self.access.run("kubectl", "logs", "-n", OPERATOR, "deployment/flashover-operator", check=False).stdout
