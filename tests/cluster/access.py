"""A cluster as its administrator sees it. Only the kubeconfig that is given is ever read."""

import base64
import json
import ssl
import subprocess
import time

import httpx
import yaml

from flashover_operator.api.names import API_VERSION, DEPLOYMENT, KIND, POOL_VERSION, ROLE, condition, dig
from tools.setup_env import ROOT

CHART = ROOT / "charts" / "flashover"
OPERATOR = "flashover-system"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
KIND_LABEL, CARD = "example.com/kind", "example.com/card"  # each worker has one card, which is only a number
CONTROL = "node-role.kubernetes.io/control-plane"
_GROUPS = {
    "modeldeployments": API_VERSION,
    "controllerrevisions": "apps/v1",
    "deployments": "apps/v1",
    "statefulsets": "apps/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "poddisruptionbudgets": "policy/v1",
    "endpointslices": "discovery.k8s.io/v1",
    "rolebindings": "rbac.authorization.k8s.io/v1",
    "subjectaccessreviews": "authorization.k8s.io/v1",
    "inferencepools": POOL_VERSION,
    "customresourcedefinitions": "apiextensions.k8s.io/v1",
    "leases": "coordination.k8s.io/v1",
    "storageclasses": "storage.k8s.io/v1",
}


def until(check, what, seconds=300, pause=0.2):
    """Return the first true answer. `what` may be a function, which is asked only on failure."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(pause)
    return found


def path(plural, namespace=None, name=None):
    group = f"apis/{_GROUPS[plural]}" if plural in _GROUPS else "api/v1"
    return "/".join(filter(None, (f"/{group}", namespace and f"namespaces/{namespace}", plural, name)))


class Access:
    def __init__(self, kubeconfig, programs):
        self.kubeconfig, self._programs, self._home = kubeconfig, programs, kubeconfig.parent
        config = yaml.safe_load(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
        if "token" not in user:
            pair = self._home / "client.pem"
            pair.write_bytes(b"".join(base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key")))
            tls.load_cert_chain(pair)
        headers = {"Authorization": f"Bearer {user['token']}"} if "token" in user else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=cluster["server"], verify=tls, headers=headers, timeout=120, limits=limits, trust_env=False
        )

    def run(self, program, *arguments, text=None, check=True):
        command = [self._programs / program, "--kubeconfig", self.kubeconfig, *map(str, arguments)]
        done = subprocess.run(command, input=text, capture_output=True, text=True, env={"HOME": str(self._home)})
        assert not (check and done.returncode), done.stderr
        return done

    def get(self, plural, namespace, name):
        reply = self.http.get(path(plural, namespace, name))
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def list(self, plural, namespace=None, labels=None):
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        return (
            self.http.get(path(plural, namespace), params={"labelSelector": selector})
            .raise_for_status()
            .json()["items"]
        )

    def create(self, plural, namespace, body):
        reply = self.http.post(path(plural, namespace), json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def patch(self, plural, namespace, name, body, check=True):
        headers = {"Content-Type": "application/merge-patch+json"}
        reply = self.http.patch(path(plural, namespace, name), content=json.dumps(body), headers=headers)
        assert reply.is_success or not check, reply.text

    def delete(self, plural, namespace, name, **options):
        return self.http.request("DELETE", path(plural, namespace, name), json=options)

    def namespace(self, name):
        self.create("namespaces", None, {"metadata": {"name": name, "labels": RESTRICTED}})
        until(lambda: self.get("serviceaccounts", name, "default"), "the default service account")
        return name

    def evict(self, pod):
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return self.http.post(path("pods", namespace, f"{name}/eviction"), json=body).status_code

    def cordon(self, node, closed=True):
        self.patch("nodes", None, node, {"spec": {"unschedulable": closed}})

    def install(self, *settings, release="flashover", namespace=OPERATOR, chart=CHART):
        """Install or upgrade the chart, and return the operator's pod once it is ready."""
        (values := self._home / "values.json").write_text(json.dumps(VALUES))
        flags = [word for setting in settings for word in ("--set", setting)]
        self.run(
            "helm", "upgrade", "--install", release, chart, "-n", namespace, "-f", values, "--reset-values", *flags
        )
        return self.operator(namespace, release)

    def operator(self, namespace=OPERATOR, release="flashover"):
        def ready():
            deployment = self.get("deployments", namespace, f"{release}-operator")
            status, pods = deployment["status"], self.list("pods", namespace, {"app.kubernetes.io/instance": release})
            current = status.get("observedGeneration") == deployment["metadata"]["generation"] and status.get(
                "updatedReplicas"
            )
            serving = len(pods) == 1 and is_ready(pods[0]) and "deletionTimestamp" not in pods[0]["metadata"]
            return current and serving and status.get("replicas") == 1 and pods[0]

        return until(ready, lambda: f"the operator: {[pod['status'] for pod in self.list('pods', namespace)]}")


class Deployment:
    def __init__(self, access, namespace, name, **spec):
        self._access, self.namespace, self.name = access, namespace, name
        self.address = ("modeldeployments", namespace, name)
        access.create(
            *self.address[:2], {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
        )

    def edit(self, **spec):
        self._access.patch(*self.address, {"spec": spec})

    def status(self):
        return self._access.get(*self.address).get("status", {})

    def until(self, reason, also=lambda status: True):
        """Return the status once the operator has seen the newest spec, and gives this reason for it."""

        def reached():
            found = self._access.get(*self.address)
            ready = condition(found, "Ready")
            current = ready.get("observedGeneration") == found["metadata"]["generation"]
            return current and reason in (None, ready["reason"]) and also(found["status"]) and found["status"]

        return until(reached, lambda: f"{reason} in {json.dumps(self.status(), indent=1)}")

    def children(self, plural, role=None):
        return self._access.list(plural, self.namespace, {DEPLOYMENT: self.name} | ({ROLE: role} if role else {}))

    def pods(self):
        """The engines that are not ending, each replica's in the order of its stages."""
        return [pod for pod in self.children("pods", "engine") if "deletionTimestamp" not in pod["metadata"]]


def is_ready(pod):
    return condition(pod, "Ready").get("status") == "True"


def message(status):
    return status["conditions"][0]["message"]


def uids(objects):
    return {each["metadata"]["uid"] for each in objects}


def nodes_of(pods):
    return [dig(pod, "spec", "nodeName") for pod in pods]


PRETEND = "example.com/pretend"  # a label and a taint of the nodes whose engines are not really run
VALUES = {
    "nodeTypes": {
        "alpha": {"selector": {KIND_LABEL: "alpha"}, "resourceName": CARD},
        "beta": {"selector": {KIND_LABEL: "beta"}, "resourceName": CARD},
        "crowd": {"selector": {KIND_LABEL: "crowd"}, "tolerations": [{"key": PRETEND, "operator": "Exists"}]},
    },
    "nodeGraceSeconds": 10,
    "discovery": {"tolerations": [{"key": PRETEND, "operator": "Exists"}]},
    "operator": {"nodeSelector": {CONTROL: ""}, "tolerations": [{"key": CONTROL, "operator": "Exists"}]},
}
