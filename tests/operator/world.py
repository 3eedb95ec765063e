"""A cluster of dictionaries around `decide`, with a clock that is set by hand."""

import json
import pickle
from collections import Counter
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from functools import cache

from flashover.checkpoint.opening import open_checkpoint
from flashover_operator.api.names import ROLE, STAGE, claims_of, dig, label, name_of
from flashover_operator.api.quantities import amounts, limits, requests
from flashover_operator.api.records import Inspection
from flashover_operator.api.values import Values
from flashover_operator.reconcile.decide import decide
from flashover_operator.reconcile.observed import Observed

GPU = "nvidia.com/gpu"
ENDED = ("Failed", "Succeeded")
HUB = {"huggingFace": "maker/model"}
RIG = [{"nodeType": "rtx8000", "gpus": 2}, {"nodeType": "v100-32gb", "gpus": 2}]
SHORTER = {"engine": {"maxModelLen": 4096}}
PRODUCTS = {
    "v100": ("Tesla-V100-SXM2-32GB", 32768),
    "rtx8000": ("Quadro-RTX-8000", 49152),
    "h100": ("NVIDIA-H100-80GB-HBM3", 81559),
}


@cache
def inspection():
    """The real model's geometry."""
    checkpoint = open_checkpoint("synthetic:nvfp4")
    return Inspection.of(checkpoint.census, checkpoint.raw_config, 133 * 10**9, "c" * 40)


def node(name, card=None, gpus=2, memory="128Gi", labels=None, resource=GPU, **spec):
    found = {f"{GPU}.product": PRODUCTS[card][0], f"{GPU}.memory": str(PRODUCTS[card][1])} if card else {}
    allocatable = {"cpu": "32", "memory": memory, resource: str(gpus)}
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name} | found | (labels or {})},
        "spec": spec,
        "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def rig():
    return [node("turing", "rtx8000"), node("volta", "v100")]


def two_rigs():
    return [*rig(), node("turing-2", "rtx8000"), node("volta-2", "v100")]


def ended(code, log="", reason="Error", at="2026-01-01T00:00:00Z"):
    state = {"terminated": {"exitCode": code, "reason": reason, "message": log, "finishedAt": at}}
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": [{"name": "engine", "state": state}]}


def waiting(reason, message="", **more):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"phase": "Pending", "containerStatuses": [{"name": "engine", "image": "an-image", "state": state} | more]}


READY = {"phase": "Running", "podIP": "192.0.2.9", "conditions": [{"type": "Ready", "status": "True"}]}
LOADING = {"phase": "Running", "podIP": "192.0.2.9"}


class World:
    def __init__(self, nodes=None, values=None, **spec):
        self.nodes = {name_of(each): each for each in (rig() if nodes is None else nodes)}
        self.values = Values.model_validate(values or {})
        spec = {
            key: value
            for key, value in ({"model": HUB, "stages": RIG, "replicas": 1} | spec).items()
            if value is not None
        }
        self.resource = {"metadata": {"name": "qwen", "namespace": "ai", "uid": "1", "generation": 1}, "spec": spec}
        self.objects, self.taken, self.health, self.refusals, self.volumes, self.given = {}, {}, {}, {}, {}, {}
        self.classes, self.now = {}, datetime(2026, 1, 1, tzinfo=UTC)
        self.fates = {"inspect": ended(0, json.dumps(inspection().dump())), "download": ended(0), "engine": READY}
        self.fates["check"], self.admission = ended(0), lambda pod: ""  # the latter gives a reason to refuse a pod
        self.notes, self.verdicts, self.quota, self.limit_ranges, self.policies = {}, {}, {}, {}, {}
        self.fates["lend"], self.routers = READY, []  # the latter are pods that a StatefulSet would have made
        self.missing_secrets, self._secrets = set(), {}
        self.home = None  # the operator's namespace
        self.draining = False  # deleted engines stay until this is unset
        self.made, self.events, self.least_ready, self._refused = [], [], None, {}

    def edit(self, **spec):
        self.resource["spec"] = self.resource["spec"] | spec
        self.resource["metadata"]["generation"] += 1
        self.least_ready = None
        return self

    def give_claim(self, name, mode="ReadWriteOnce", only_on=None):
        self.given[name] = {"metadata": {"name": name}, "spec": {"accessModes": [mode], "volumeName": name}}
        term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [only_on]}]}
        self.volumes[name] = {"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}} if only_on else {}}

    def set_ready(self, name, ready):
        self.nodes[name]["status"]["conditions"][0]["status"] = "True" if ready else "Unknown"

    def step(self, seconds=0):
        self.now += timedelta(seconds=seconds)
        claims = {name_of(each): each for each in self.all("PersistentVolumeClaim")} | self.given
        taken = {name: amounts(each) for name, each in self.taken.items()}
        seen = Observed(
            self.resource,
            self.now,
            list(self.objects.values()),
            self.nodes,
            taken,
            claims,
            self.volumes,
            self.classes,
            self.health,
            self.refusals | self._refused,
            self.notes,
            self.verdicts,
            {"team": self._quota()} if self.quota else {},
            self.limit_ranges,
            self.policies,
            self.home,
            self.routers,
            self._secrets,
        )
        untouched = pickle.loads(pickle.dumps(seen))
        self.decision = decision = decide(seen, self.values)
        assert seen == untouched
        self.resource["status"] = decision.status.dump()
        self.events += decision.events
        self.verdicts, self._refused = {name_of(pod): self._refusal(pod) for pod in decision.trials}, {}
        self._secrets = {name_of(each): name_of(each) not in self.missing_secrets for each in decision.secrets}
        for pod, patch in decision.patches:
            for key, value in patch["metadata"].items():
                pod["metadata"][key] |= value
            if dig(patch, "spec", "activeDeadlineSeconds") and not self.draining:
                pod["status"] = ended(143) | {"reason": "DeadlineExceeded"}
        for child in decision.unwanted:
            child["metadata"]["deletionTimestamp"] = self.now.isoformat()
        for child in decision.wanted:
            self._keep(pickle.loads(pickle.dumps(child)))
        for key, child in list(self.objects.items()):
            held = label(child, ROLE) == "engine" and (self.draining or self._lost(child))
            if "deletionTimestamp" in child["metadata"] and not held:
                del self.objects[key]
        ready = decision.status.ready_replicas
        self.least_ready = ready if self.least_ready is None else min(ready, self.least_ready)
        self._check()
        return self

    def settle(self, steps=10, seconds=0):
        state = None if seconds else self._state()
        for _ in range(steps):
            self.step(seconds)
            if not seconds and state == (state := self._state()):
                break
        return self

    def finish_downloads(self):
        """Those that run, and those that will follow them."""
        self.fates["download"] = ended(0)
        for pod in self.all("Pod", "download"):
            pod["status"] = ended(0)
        return self.settle(16)

    def all(self, kind, role=None):
        return [each for (its, _), each in self.objects.items() if its == kind and role in (None, label(each, ROLE))]

    @property
    def pods(self):
        live = [pod for pod in self.all("Pod", "engine") if "deletionTimestamp" not in pod["metadata"]]
        return sorted(live, key=lambda pod: label(pod, STAGE))

    @property
    def where(self):
        return [pod["spec"]["nodeName"] for pod in self.pods]

    @property
    def status(self):
        return self.resource["status"]

    @property
    def reason(self):
        return self.status["conditions"][0]["reason"]

    @property
    def message(self):
        return self.status["conditions"][0]["message"]

    def _state(self):
        return repr((self.resource, self.objects, self.verdicts, self._secrets, self._refused))

    def _keep(self, child):
        key = child["kind"], name_of(child)
        if found := self.objects.get(key):
            child["metadata"]["annotations"] = found["metadata"]["annotations"] | child["metadata"]["annotations"]
            found["metadata"] |= child["metadata"]
            found |= {"spec": child["spec"]} if key[0] != "Pod" and "spec" in child else {}
        elif key[0] == "Pod" and (refusal := self._refusal(child)):
            self._refused[key] = refusal
        elif key not in self.refusals:
            self.objects[key] = child
            self.made.append(child)
            child["metadata"]["creationTimestamp"] = self.now.isoformat()
            if child["kind"] == "Pod":
                required = child["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
                child["spec"]["nodeName"] = required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]
                fate = self.fates[label(child, ROLE)]
                child["status"] = deepcopy(fate(child) if callable(fate) else fate)
                if gates := child["status"].pop("gates", None):  # as a webhook adds them
                    child["spec"]["schedulingGates"] = gates

    def _quota(self, *more):
        """`quota` holds the hard figures, in thousandths of a core for the CPU."""
        used = Counter({"count/pods": len(self.all("Pod")) + len(more)})
        for pod in [each for each in self.all("Pod") if each["status"]["phase"] not in ENDED] + list(more):
            used["pods"] += 1
            for kind, count in ("requests", requests), ("limits", limits):
                used.update({f"{kind}.{key}": value for key, value in count(pod["spec"]).items()})

        def written(figures):
            return {key: f"{figures[key]}{'m' * key.endswith('cpu')}" for key in self.quota}

        return {"metadata": {"name": "team"}, "spec": {"hard": written(self.quota)}, "status": {"used": written(used)}}

    def _refusal(self, pod):
        """In the order of the API server's own checks."""
        if refusal := self.admission(pod):
            return refusal
        for kind, _, resource in (key.partition(".") for key in self.quota if key.endswith((".cpu", ".memory"))):
            if not all(dig(each, "resources", kind, resource) for each in pod["spec"]["containers"]):
                return f"failed quota: team: must specify {kind}.{resource}"
        before, after = (self._quota(*more)["status"]["used"] for more in ((), (pod,)))
        over = [
            key for key, most in self.quota.items() if before[key] != after[key] and int(after[key].rstrip("m")) > most
        ]
        return f"exceeded quota: team, requested: {over[0]}" if over else ""

    def _lost(self, pod):
        return dig(self.nodes, pod["spec"]["nodeName"], "status", "conditions", default=[{}])[0].get("status") != "True"

    def _check(self):
        """What must hold after every pass of every test."""
        held, mounted = Counter(), {}
        for pod in (pod for pod in self.all("Pod") if pod["status"]["phase"] not in ENDED):
            held[where := pod["spec"]["nodeName"]] += requests(pod["spec"])[GPU]
            cards = int(dig(self.nodes, where, "status", "allocatable", GPU, default=0))
            assert not cards or held[where] <= cards  # a device plugin that restarts reports none
            for claim in claims_of(pod):
                shared = dig(self.given, claim, "spec", "accessModes") == ["ReadWriteMany"]
                assert shared or mounted.setdefault(claim, where) == where


def names(world):
    return [name_of(pod) for pod in world.pods]


def engine(**fields):
    return {"podOverrides": {"spec": {"containers": [{"name": "engine"} | fields]}}}


def note(reason, message, kind="Warning"):
    return {"type": kind, "reason": reason, "message": message}


def flags(pod):
    return dict(word.partition("=")[::2] for word in pod["spec"]["containers"][0]["args"])


def resources(pod):
    return pod["spec"]["containers"][0]["resources"]


def volume(pod, name):
    return next(each for each in pod["spec"]["volumes"] if each["name"] == name)
