"""The names by which the operator knows its objects."""

import hashlib
import json
from typing import Any

Object = dict[str, Any]  # a Kubernetes object, or a part of one, as JSON

GROUP, VERSION, KIND, PLURAL = "serving.flashover.dev", "v1alpha1", "ModelDeployment", "modeldeployments"
API_VERSION = f"{GROUP}/{VERSION}"
MANAGER = "flashover-operator"

# Labels
DEPLOYMENT = f"{GROUP}/deployment"  # the resource's name, on every child
ROLE = f"{GROUP}/role"  # what a child is for, such as engine, download, weights or cache
REPLICA = f"{GROUP}/replica"  # a replica's id, which outlasts its restarts
STAGE = f"{GROUP}/stage"  # a pod's place in its replica; 0 takes the requests

# Annotations
NODE = f"{GROUP}/node"  # the one node that may mount a claim
COMPLETE = f"{GROUP}/complete"  # a claim's download has ended
APPLIED = f"{GROUP}/applied"  # a digest of the manifest, which shows when a field has been left out since

PORT = 8000  # of engines and of download jobs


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


def deleting(found: Object) -> bool:
    return bool(found["metadata"].get("deletionTimestamp"))


def condition(found: Object, kind: str) -> Object:
    return next((each for each in dig(found, "status", "conditions", default=[]) if each["type"] == kind), {})
