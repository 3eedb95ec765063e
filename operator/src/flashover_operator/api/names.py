"""The names by which the operator knows its objects."""

import hashlib
import json
from datetime import datetime
from typing import Any

Object = dict[str, Any]  # a Kubernetes object, or a part of one, as JSON

GROUP, VERSION, KIND, PLURAL = "serving.flashover.dev", "v1alpha1", "ModelDeployment", "modeldeployments"
API_VERSION = f"{GROUP}/{VERSION}"
MANAGER = "flashover-operator"
POOL, POOL_VERSION = "InferencePool", "inference.networking.k8s.io/v1"  # a kind that a cluster may lack

# Labels
DEPLOYMENT = f"{GROUP}/deployment"  # the resource's name, on every child
ROLE = f"{GROUP}/role"  # what a child is for, such as engine, download, weights or cache
REPLICA = f"{GROUP}/replica"  # a replica's id, which outlasts its restarts
STAGE = f"{GROUP}/stage"  # a pod's place in its replica; 0 takes the requests

# Annotations
NODE = f"{GROUP}/node"  # the one node that may mount a claim
COMPLETE = f"{GROUP}/complete"  # a claim's download has ended
CHOSEN = f"{GROUP}/chosen-class"  # a claim's class was named, and was not just the default
FAILED = f"{GROUP}/failed"  # when the replica of a pod that is kept for its log failed
APPLIED = f"{GROUP}/applied"  # a digest of the manifest, which shows when a field has been left out since

PORT = 8000  # of engines and of download jobs
ROUTER_STATUS_PORT, ROUTER_SYNC_PORT = 8404, 8405  # a router's probes and metrics, and its talk with its twin


def digest(*parts: Any, length: int = 8) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


def dig(value: Any, *path: str, default: Any = None) -> Any:
    """`value[a][b]`, or the default where a level is missing or null."""
    for key in path:
        value = value.get(key) if value else None
    return default if value is None else value


def name_of(found: Object) -> str:
    return found["metadata"]["name"]


def label(found: Object, key: str) -> str | None:
    return dig(found, "metadata", "labels", key)


def owned(found: Object) -> bool:
    """By a resource. A label alone may have been copied."""
    return any(each["kind"] == KIND for each in found["metadata"].get("ownerReferences", []))


def deleting(found: Object) -> bool:
    return bool(found["metadata"].get("deletionTimestamp"))


def ended(pod: Object) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def age(found: Object, now: datetime) -> float:
    return (now - datetime.fromisoformat(found["metadata"]["creationTimestamp"])).total_seconds()


def claims_of(pod: Object) -> list[str]:
    names = (dig(each, "persistentVolumeClaim", "claimName") for each in dig(pod, "spec", "volumes", default=[]))
    return list(filter(None, names))


def condition(found: Object, kind: str) -> Object:
    return next((each for each in dig(found, "status", "conditions", default=[]) if each["type"] == kind), {})
