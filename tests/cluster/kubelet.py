"""Stands in for every node's kubelet, and for a provisioner of local volumes.

It renews leases, and runs each scheduled pod's real command with its environment, volumes and probes. On nodes labelled
as pretend, engines and their checks are only reported to have started, once their image and secrets are there.
"""

import base64
import json
import os
import re
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx

from flashover_operator.api.names import ROLE, deleting, dig, label, name_of
from tests.cluster.access import PRETEND, is_ready, path
from tools.setup_env import ROOT

PROVISIONER = "example.com/local"
CRASH = "PRETEND_TO_CRASH"  # a variable with which a pretended engine never starts
_IMAGES = r"flashover(-operator:[\w.]+|:[\w.]+-(cpu|cuda12|rocm))"
_PRETENDED = ("engine", "check", "router")
_IMAGE_FOLDERS = sorted({str(Path(folder).resolve()) for folder in (ROOT, sys.prefix, sys.base_prefix)})


def now(form="%Y-%m-%dT%H:%M:%SZ"):
    return datetime.now(UTC).strftime(form)


def lease(node):
    return {"holderIdentity": node, "leaseDurationSeconds": 40, "renewTime": now("%Y-%m-%dT%H:%M:%S.%fZ")}


def open_folder(folder):
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o777)
    return folder


class Kubelet:
    def __init__(self, access, network, folder, api_port):
        self.access, self.network, self.folder, self.api_port = access, network, folder, api_port
        self.pods, self.down, self.stopping = {}, set(), threading.Event()
        self._nodes, self._unready = {}, set()
        for work in (
            self._renew,
            self._confirm,
            lambda: self._watch("pods", self._pod),
            lambda: self._watch("persistentvolumeclaims", self._claim),
        ):
            threading.Thread(target=self._persist, args=(work,), daemon=True).start()

    def add_node(self, name, labels, **capacity):
        taints = [{"key": PRETEND, "effect": "NoSchedule"}] if PRETEND in labels else []
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name} | labels}
        capacity = {"cpu": "32", "memory": "64Gi", "pods": "250"} | capacity
        self.access.create(
            "nodes", None, {"metadata": metadata, "spec": {"taints": taints}, "status": {"capacity": capacity}}
        )
        self.access.create("leases", "kube-node-lease", {"metadata": {"name": name}, "spec": lease(name)})
        self._nodes[name] = labels
        self.restore(name)

    def lose(self, node):
        """As a power cut would: the processes end, and nobody is told."""
        self.down.add(node)
        for pod in list(self.pods.values()):
            if pod.node == node:
                pod.kill()

    def restore(self, node):
        self.down.discard(node)
        self._tell(node, "True")

    def blink(self, node, seconds):
        """As when a kubelet restarts: the node is not ready for a moment, and its containers run on."""
        self._unready.add(node)
        self._tell(node, "False")
        time.sleep(seconds)
        self._tell(node, "True")
        self._unready.discard(node)

    def _confirm(self):
        """The node's controller marks the pods of an unready node, and may get to them long after it has returned."""
        for pod in list(self.pods.values()):
            if pod.node not in self.down | self._unready:
                pod.confirm()
        self.stopping.wait(1)

    def _tell(self, node, status):
        ready = {"type": "Ready", "status": status, "lastHeartbeatTime": now(), "lastTransitionTime": now()}
        self.access.patch("nodes", None, f"{node}/status", {"status": {"conditions": [ready]}})

    def close(self):
        self.stopping.set()
        for pod in list(self.pods.values()):
            pod.kill()
            pod.join(60)

    def _persist(self, work):
        while not self.stopping.is_set():
            try:
                work()
            except httpx.HTTPError:
                self.stopping.wait(0.3)
            except Exception:
                if not self.stopping.wait(1):
                    traceback.print_exc()

    def _renew(self):
        for node in set(self._nodes) - self.down:
            self.access.patch("leases", "kube-node-lease", node, {"spec": lease(node)})
        self.stopping.wait(3)

    def _watch(self, plural, handle):
        with self.access.http.stream("GET", path(plural), params={"watch": "true"}, timeout=None) as reply:
            for line in reply.raise_for_status().iter_lines():
                event = json.loads(line)
                if event["type"] != "ERROR" and not self.stopping.is_set():
                    handle(event["object"], event["type"] == "DELETED")

    def _pod(self, found, gone):
        uid, node = found["metadata"]["uid"], dig(found, "spec", "nodeName")
        if uid in self.pods:
            self.pods[uid].hear(found, gone)
        elif node and not gone:
            self.pods[uid] = Pod(self, found, PRETEND in self._nodes[node] and label(found, ROLE) in _PRETENDED)
            self.pods[uid].start()

    def _claim(self, claim, gone):
        metadata, spec = claim["metadata"], claim["spec"]
        node, folder = dig(metadata, "annotations", "volume.kubernetes.io/selected-node"), self.folder / metadata["uid"]
        if gone or not node or folder.exists():
            return
        term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
        volume = {
            "capacity": spec["resources"]["requests"],
            "accessModes": spec["accessModes"],
            "storageClassName": spec["storageClassName"],
            "claimRef": {key: metadata[key] for key in ("name", "namespace", "uid")},
            "local": {"path": str(open_folder(folder))},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        }
        self.access.create("persistentvolumes", None, {"metadata": {"name": metadata["uid"]}, "spec": volume})


class Pod(threading.Thread):
    def __init__(self, kubelet, found, pretend):
        super().__init__(daemon=True)
        self._kubelet, self._access, self._found, self._pretend = kubelet, kubelet.access, found, pretend
        self._namespace, self._name, self._uid = (found["metadata"][key] for key in ("namespace", "name", "uid"))
        self._spec, self._container, self.node = (
            found["spec"],
            found["spec"]["containers"][0],
            found["spec"]["nodeName"],
        )
        self._folder = kubelet.folder / "pods" / f"{self._name}-{self._uid[:4]}"
        self._ending, self._process, self._address, self._restarts = threading.Event(), None, None, 0
        self._killed, self._stirred, self._last = (
            threading.Event(),
            threading.Event(),
            None,
        )  # stirred: killed or ending
        self._reporting = threading.RLock()  # or a confirmation could undo the report of an end
        self.hear(found, False)

    def hear(self, found, gone):
        self._shown_ready = is_ready(found)
        if gone or deleting(found):
            self._ending.set()
            self._stirred.set()
        if gone or "activeDeadlineSeconds" in found["spec"]:
            self.kill()

    def kill(self):
        if self._process:
            self._process.kill()
        self._killed.set()
        self._stirred.set()
        if self._kubelet.stopping.is_set():
            self._ending.set()

    def run(self):
        if not re.fullmatch(_IMAGES, self._container["image"]):
            self._report(
                "Pending", {"waiting": {"reason": "ErrImagePull", "message": f"{self._container['image']}: not found"}}
            )
        elif self._persistently(self._mount_secrets):
            self._act() if self._pretend else self._live()
        self._ending.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}}
        self._persistently(lambda: self._access.delete("pods", self._namespace, self._name, **options))

    def confirm(self):
        """As a kubelet does, say again that the pod is ready if someone else has said that it is not."""
        if self._last and not self._shown_ready and not self._stirred.is_set():
            with self._reporting:
                if self._last:
                    self._report(*self._last)

    def _persistently(self, call):
        """Outlast an API server that is away."""
        while self._node_is_up():
            with suppress(httpx.HTTPError):
                answer = call()
                if not isinstance(answer, httpx.Response) or answer.status_code in (200, 404, 409, 422):
                    return answer
            self._kubelet.stopping.wait(0.3)
        return None

    def _mount_secrets(self):
        """Only an event tells of a missing secret. Return whether the pod is still wanted once all are there."""
        names = filter(None, (dig(each, "secret", "secretName") for each in self._spec["volumes"]))
        for name in (name for name in names if not self._access.get("secrets", self._namespace, name)):
            self._report("Pending", {"waiting": {"reason": "ContainerCreating"}})
            about = {"kind": "Pod", "namespace": self._namespace, "name": self._name, "uid": self._uid}
            event = {"metadata": {"generateName": "mount-"}, "involvedObject": about, "type": "Warning"}
            event |= {"reason": "FailedMount", "message": f'MountVolume.SetUp failed : secret "{name}" not found'}
            self._access.http.post(path("events", self._namespace), json=event)
            while not self._ending.wait(0.5) and not self._access.get("secrets", self._namespace, name):
                pass
        return not self._ending.is_set()

    def _act(self):
        if label(self._found, ROLE) == "check":
            self._report("Succeeded", {"terminated": {"exitCode": 0}})
            return
        if not any(each["name"] == CRASH for each in self._container["env"]):
            self._report("Running", {"running": {"startedAt": now()}}, ready=True)
            self._stirred.wait()
            if not self._killed.is_set():
                return
        self._report("Failed", {"terminated": {"exitCode": 137, "finishedAt": now(), "message": "Killed"}})

    def _live(self):
        self._address = self._kubelet.network.address(self._namespace, self._name)
        policy, result = self._spec["restartPolicy"], open_folder(self._folder) / "result"
        while self._node_is_up() and not self._ending.is_set():
            result.write_text("")
            result.chmod(0o666)
            try:
                command, environment = self._prepare(result)
            except LookupError as missing:
                self._report("Pending", {"waiting": {"reason": "CreateContainerConfigError", "message": str(missing)}})
                self._ending.wait(1)
                continue
            with (log := self._folder / f"{self._restarts}.log").open("w") as file:
                self._process = subprocess.Popen(
                    command, env=environment, stdout=file, stderr=file, stdin=subprocess.DEVNULL
                )
            self._supervise()
            code = self._process.wait() if self._process.wait() >= 0 else 128 - self._process.returncode
            fall_back = code and self._container["terminationMessagePolicy"] == "FallbackToLogsOnError"
            said = result.read_text()[-4096:] or (log.read_text()[-2048:] if fall_back else "")
            ended = {
                "terminated": {
                    "exitCode": code,
                    "reason": "Error" if code else "Completed",
                    "message": said,
                    "finishedAt": now(),
                }
            }
            if policy == "Never" or (policy == "OnFailure" and not code) or self._ending.is_set():
                self._report("Failed" if code else "Succeeded", ended)
                return
            self._report("Running", {"waiting": {"reason": "CrashLoopBackOff"}}, lastState=ended)
            self._restarts += 1
            self._ending.wait(2)

    def _supervise(self):
        container, process, running = self._container, self._process, {"running": {"startedAt": now()}}
        probes = {
            kind: container[f"{kind}Probe"]
            for kind in ("startup", "liveness", "readiness")
            if f"{kind}Probe" in container
        }
        due, misses, ready = dict.fromkeys(probes, 0), dict.fromkeys(probes, 0), "readiness" not in probes
        self._report("Running", running, ready)
        while process.poll() is None and not self._ending.wait(0.1):
            for kind in [kind for kind in (["startup"] if "startup" in due else due) if due[kind] < time.monotonic()]:
                probe, due[kind] = probes[kind], time.monotonic() + probes[kind]["periodSeconds"]
                misses[kind] = 0 if self._passes(probe) else misses[kind] + 1
                failed = misses[kind] >= probe["failureThreshold"]
                if kind == "readiness" and (failed if ready else not misses[kind]):
                    self._report("Running", running, ready := not ready)
                elif kind == "startup" and not misses[kind]:
                    del due[kind]
                elif kind != "readiness" and failed:
                    process.kill()
        grace, pause = (
            self._spec["terminationGracePeriodSeconds"],
            dig(container, "lifecycle", "preStop", "sleep", "seconds", default=0),
        )
        for seconds, then in ((pause, process.terminate), (grace - pause, process.kill)):
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                then()

    def _passes(self, probe):
        port = next(
            each["containerPort"] for each in self._container["ports"] if each["name"] == probe["httpGet"]["port"]
        )
        with suppress(httpx.HTTPError):
            url = f"http://{self._address}:{port}{probe['httpGet']['path']}"
            return httpx.get(url, timeout=probe["timeoutSeconds"], trust_env=False, verify=False).status_code < 400
        return False

    def _prepare(self, result):
        network, container, volumes = (
            self._kubelet.network,
            self._container,
            {each["name"]: each for each in self._spec["volumes"]},
        )
        mounts = [
            (str(self._volume(volumes[each["name"]])), each["mountPath"], each.get("readOnly", False))
            for each in container["volumeMounts"]
        ]
        mounts += (
            [(str(result), container["terminationMessagePath"], False)]
            if self._spec["restartPolicy"] != "Always"
            else []
        )
        environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "USER": "flashover"}
        environment["PYTHONPATH"] = os.pathsep.join(str(ROOT / part / "src") for part in ("engine", "operator"))
        environment |= {"KUBERNETES_SERVICE_HOST": network.host, "KUBERNETES_SERVICE_PORT": str(self._kubelet.api_port)}
        services = self._access.list("services", self._namespace)
        for service in services if self._spec["enableServiceLinks"] else ():
            environment[f"{name_of(service).upper().replace('-', '_')}_PORT"] = (
                f"tcp://{service['spec']['clusterIP']}:80"
            )

        def expand(text):
            return re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment.get(m[1], m[0]) if m[1] else "$", text)

        for each in container.get("env", []):
            key = dig(each, "valueFrom", "secretKeyRef")
            environment[each["name"]] = self._secret(key["name"])[key["key"]] if key else expand(each.get("value", ""))
        words = [expand(word) for word in container["command"] + container["args"]]
        box = None
        if network.isolated:
            names = [host_name := self._spec.get("hostname", self._name)[:63]]
            for service in (each for each in services if name_of(each) == self._spec.get("subdomain")):
                if (
                    service["spec"].get("publishNotReadyAddresses")
                    and service["spec"]["selector"].items() <= self._found["metadata"]["labels"].items()
                ):
                    names.append(f"{host_name}.{name_of(service)}.{self._namespace}.svc")
            network.publish(self._address, *reversed(names))
            mounts.append((str(network.hosts), "/etc/hosts", True))
            user = self._spec["securityContext"]["runAsUser"]
            box = {
                "network": network.plug(self._address),
                "host_name": host_name,
                "user": user,
                "mounts": mounts,
                "image": _IMAGE_FOLDERS,
            }
        else:
            words = [self._rewritten(word, mounts) for word in words]
            environment = {
                name: self._rewritten(value, mounts) if "PATH" not in name else value
                for name, value in environment.items()
            }
        return [sys.executable, "-IS", Path(__file__).with_name("enter.py"), json.dumps(box), *words], environment

    def _rewritten(self, word, mounts):
        """Without namespaces, a pod's paths and addresses are turned into this machine's."""
        flag, equals, value = word.rpartition("=")
        if peer := re.fullmatch(r"([\w-]+)\.[\w-]+\.([\w-]+)\.svc", value):
            value = self._kubelet.network.address(peer[2], peer[1])
        sources = (
            source + value.removeprefix(target) for source, target, _ in mounts if f"{value}/".startswith(f"{target}/")
        )
        return flag + equals + (self._address if value in ("0.0.0.0", "::") else next(sources, value))

    def _volume(self, volume):
        if claim := dig(volume, "persistentVolumeClaim", "claimName"):
            bound = self._access.get("persistentvolumeclaims", self._namespace, claim)["spec"]["volumeName"]
            return self._access.get("persistentvolumes", None, bound)["spec"]["local"]["path"]
        folder, files = open_folder(self._folder / volume["name"]), {}
        if secret := volume.get("secret"):
            data = self._secret(secret["secretName"])
            files = {item["path"]: data[item["key"]] for item in secret["items"]} if "items" in secret else data
        elif "configMap" in volume:
            files = self._access.get("configmaps", self._namespace, volume["configMap"]["name"])["data"]
        elif "projected" in volume:
            request = {"spec": {"boundObjectRef": {"kind": "Pod", "apiVersion": "v1", "name": self._name}}}
            token = self._access.create(
                f"serviceaccounts/{self._spec['serviceAccountName']}/token", self._namespace, request
            )
            files = {"token": token["status"]["token"], "ca.crt": (self._kubelet.folder / "server.crt").read_text()}
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o644)
        return folder

    def _secret(self, name):
        if not (secret := self._access.get("secrets", self._namespace, name)):
            raise LookupError(f'secret "{name}" not found')
        return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}

    def _node_is_up(self):
        while self.node in self._kubelet.down and not self._kubelet.stopping.wait(0.2):
            pass
        return not self._kubelet.stopping.is_set()

    def _report(self, phase, state, ready=False, **more):
        container = {key: self._container[key] for key in ("name", "image")} | {"imageID": "", "ready": ready}
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now()}],
            "containerStatuses": [container | {"restartCount": self._restarts, "state": state} | more],
        } | ({"podIP": self._address, "podIPs": [{"ip": self._address}]} if self._address else {})
        body = json.dumps({"metadata": {"uid": self._uid}, "status": status})
        address = path("pods", self._namespace, f"{self._name}/status")
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        with self._reporting:
            self._last, self._shown_ready = ready and (phase, state, ready), ready
            self._persistently(lambda: self._access.http.patch(address, content=body, headers=headers))
