"""The back end of `make test`: a real control plane on this machine, with a stand-in for the kubelets."""

import base64
import json
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.cluster.access import CARD, CONTROL, KIND_LABEL, OPERATOR, PRETEND, Access, is_ready, until
from tests.cluster.kubelet import PROVISIONER, Kubelet
from tests.cluster.network import Network
from tests.launch.running import free_port
from tools import cluster_programs

_AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "users": [f"system:serviceaccount:{OPERATOR}:flashover-operator"]}],
}
_CONTROLLERS = (
    "deployment,replicaset,garbagecollector,namespace,serviceaccount,root-ca-cert-publisher,disruption,endpointslice,"
    "nodelifecycle,podgc,persistentvolume-binder,pvc-protection,pv-protection,resourcequota,clusterrole-aggregation"
)


class Local:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._programs = folder, stack, cluster_programs.ensure()
        self._running = {}  # by program: its process and its flags
        self.network = network = Network(folder / "hosts")
        stack.callback(network.close)
        self.host = network.host
        port = self._start_control_plane()
        self.kubelet = kubelet = Kubelet(self.access, network, folder, port)
        stack.callback(kubelet.close)
        default = {"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
        local = {"metadata": default, "provisioner": PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer"}
        self.access.create("storageclasses", None, local)
        kubelet.add_node("control", {CONTROL: ""})
        for name in ("alpha-1", "beta-1", "beta-2"):
            kubelet.add_node(name, {KIND_LABEL: name[:-2]}, **{CARD: "1"})
        kubelet.add_node("crowd", {KIND_LABEL: "crowd", PRETEND: ""}, memory="1Ti")
        for name, product, mebibytes in (
            ("volta", "Tesla-V100-SXM2-32GB", 32768),
            ("turing", "Quadro-RTX-8000", 49152),
        ):
            labels = {PRETEND: "", "nvidia.com/gpu.product": product, "nvidia.com/gpu.memory": str(mebibytes)}
            kubelet.add_node(name, labels, **{"nvidia.com/gpu": "2"})
        self.lose, self.restore = kubelet.lose, kubelet.restore

    def kill(self, pod):
        self.kubelet.pods[pod["metadata"]["uid"]].kill()

    def interrupt_api(self, seconds):
        """The API server hangs for so long or, given None, is killed and started again."""
        process, flags = self._running["kube-apiserver"]
        if seconds:
            process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            process.send_signal(signal.SIGCONT)
        else:
            process.kill()
            process.wait()
            self._start("kube-apiserver", **flags)
        until(self._answers, "the API server to return")

    def url(self, namespace, name):
        """Where a proxy would send the Service's traffic now. An EndpointSlice takes no loopback address."""
        if self.network.isolated:
            slices = self.access.list("endpointslices", namespace, {"kubernetes.io/service-name": name})
            ready = [
                (end["addresses"][0], each["ports"][0]["port"])
                for each in slices
                for end in each["endpoints"] or []
                if end["conditions"]["ready"]
            ]
        else:
            pods = self.access.list("pods", namespace, self.access.get("services", namespace, name)["spec"]["selector"])
            serving = [pod for pod in pods if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]]
            ready = [
                (pod["status"]["podIP"], pod["spec"]["containers"][0]["ports"][0]["containerPort"]) for pod in serving
            ]
        return "http://{}:{}".format(*ready[0]) if ready else None

    def operator_calls(self):
        """From the API server's audit log: each call's verb, path and status."""
        lines = (self._folder / "audit.log").read_text().rpartition("\n")[0].splitlines()
        return [(each["verb"], each["requestURI"], each["responseStatus"]["code"]) for each in map(json.loads, lines)]

    def logs(self):
        newest = sorted(self._folder.glob("pods/*/*.log"), key=lambda log: log.stat().st_mtime)[-8:]
        return "\n".join(f"--- {log.parent.name}\n{log.read_text()[-3000:]}" for log in newest)

    def _start_control_plane(self):
        folder, token = self._folder, secrets.token_hex(16)
        client, peer, port = (free_port() for _ in range(3))
        key, certificate, kubeconfig = folder / "server.key", folder / "server.crt", folder / "kubeconfig"
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
        extensions = ["-addext", f"subjectAltName=IP:{self.host}", "-addext", "keyUsage=digitalSignature,keyCertSign"]
        subprocess.run([*request, *extensions, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        (folder / "audit.json").write_text(json.dumps(_AUDIT))
        cluster = {
            "server": f"https://{self.host}:{port}",
            "certificate-authority-data": base64.b64encode(certificate.read_bytes()).decode(),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        kubeconfig.write_text(json.dumps(config))
        self.access = Access(kubeconfig, self._programs)
        etcd = f"http://127.0.0.1:{client}"
        self._start(
            "etcd",
            data_dir=folder / "etcd",
            unsafe_no_fsync="true",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://127.0.0.1:{peer}",
        )
        self._start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=self.host,
            advertise_address=self.host,
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
            service_account_issuer="test",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="198.19.0.0/16",
            audit_policy_file=folder / "audit.json",
            audit_log_path=folder / "audit.log",
        )
        until(self._answers, lambda: (folder / "kube-apiserver.log").read_text()[-3000:])
        shared = {
            "kubeconfig": kubeconfig,
            "leader_elect": "false",
            "secure_port": 0,
            "kube_api_qps": 500,
            "kube_api_burst": 500,
        }
        self._start("kube-scheduler", **shared)
        self._start(
            "kube-controller-manager",
            controllers=_CONTROLLERS,
            root_ca_file=certificate,
            node_monitor_period="1s",
            node_monitor_grace_period="30s",
            **shared,
        )
        return port

    def _answers(self):
        with suppress(httpx.HTTPError):
            return self.access.http.get("/readyz").is_success
        return False

    def _start(self, program, **flags):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = [
            sys.executable,
            "-IS",
            Path(__file__).with_name("enter.py"),
            "null",
            self._programs / program,
            *words,
        ]
        with (self._folder / f"{program}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env={"ETCD_UNSUPPORTED_ARCH": "arm64"})
        self._running[program] = process, flags
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
