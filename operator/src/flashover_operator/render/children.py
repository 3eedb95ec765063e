"""Every child but the pods."""

from flashover_operator.api.model import Model
from flashover_operator.api.names import (
    API_VERSION,
    DEPLOYMENT,
    KIND,
    MANAGER,
    NODE,
    POOL,
    POOL_VERSION,
    PORT,
    ROLE,
    STAGE,
    Object,
    digest,
    name_of,
)
from flashover_operator.api.records import Inspection
from flashover_operator.api.spec import InferencePool, Service
from flashover_operator.api.status import Replica


def peers_name(resource: Object) -> str:
    return f"{name_of(resource)}-stages"


def link_name(resource: Object) -> str:
    return f"{name_of(resource)}-link-{digest(resource['metadata']['uid'], length=6)}"


def weights_name(resource: Object, files: str, node: str) -> str:
    return f"{name_of(resource)}-weights-{files}-{digest(node, length=6)}"


def cache_name(resource: Object, node: str) -> str:
    return f"{name_of(resource)}-cache-{digest(node, length=6)}"


def record_name(resource: Object, role: str, content: object) -> str:
    return f"{name_of(resource)}-{role}-{digest(resource['metadata']['uid'], content)}"


def inspection_name(resource: Object, identity: str) -> str:
    """An operator with another form of record finds none, and inspects again when it next has to plan."""
    return record_name(resource, "model", [identity, Inspection.model_fields["version"].default])


def engines(resource: Object) -> dict[str, str]:
    return {DEPLOYMENT: name_of(resource), ROLE: "engine"}


def leaders(resource: Object) -> dict[str, str]:
    return engines(resource) | {STAGE: "0"}


def child(
    resource: Object,
    api_version: str,
    kind: str,
    name: str,
    role: str,
    labels: Object | None = None,
    annotations: Object | None = None,
) -> Object:
    """The owner reference is all the cleaning up there is. Nothing waits for the operator."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": name_of(resource), "uid": resource["metadata"]["uid"]}
    ours = {"app.kubernetes.io/name": "flashover", "app.kubernetes.io/managed-by": MANAGER}
    metadata = {
        "name": name,
        "namespace": resource["metadata"]["namespace"],
        "labels": ours | {DEPLOYMENT: name_of(resource), ROLE: role} | (labels or {}),
        "annotations": dict(annotations or {}),
        "ownerReferences": [owner | {"controller": True}],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def service(resource: Object, wanted: Service, routers: dict[str, str] | None = None) -> Object:
    """It selects the routers if their labels are given. Stage 0 is ready only when its whole replica can generate."""
    ports = [{"name": "http", "port": wanted.port, "targetPort": "http", "protocol": "TCP"}]
    spec = {"type": wanted.type, "selector": routers or leaders(resource), "ports": ports}
    return child(resource, "v1", "Service", name_of(resource), "api", annotations=wanted.annotations) | {"spec": spec}


def inference_pool(resource: Object, wanted: InferencePool) -> Object:
    """Its gateway goes straight to the replicas, because the picker does the routers' job."""
    picker = {
        "name": wanted.endpoint_picker or f"{name_of(resource)}-epp",
        "port": {"number": wanted.port},
        "failureMode": wanted.failure_mode,
    }
    spec = {
        "selector": {"matchLabels": leaders(resource)},
        "targetPorts": [{"number": PORT}],
        "endpointPickerRef": picker,
    }
    return child(resource, POOL_VERSION, POOL, name_of(resource), "pool") | {"spec": spec}


def peers_service(resource: Object) -> Object:
    """No stage is ready until it has found the others."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": engines(resource)}
    return child(resource, "v1", "Service", peers_name(resource), "stages") | {"spec": spec}


def link_secret(resource: Object, secret: str) -> Object:
    data = {"immutable": True, "stringData": {"secret": secret}}
    return child(resource, "v1", "Secret", link_name(resource), "link") | data


def disruption_budget(resource: Object, replicas: list[Replica]) -> Object:
    """An eviction breaks at most one replica, so one fewer evictions than replicas leaves one whole."""
    spec = {
        "selector": {"matchLabels": engines(resource)},
        "minAvailable": sum(len(replica.seats) for replica in replicas) - (len(replicas) - 1),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return child(resource, "policy/v1", "PodDisruptionBudget", name_of(resource), "budget") | {"spec": spec}


def claim(resource: Object, name: str, role: str, node: str, size: str, storage_class: Object | None) -> Object:
    made = child(resource, "v1", "PersistentVolumeClaim", name, role, annotations={NODE: node})
    made["spec"] = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    if storage_class:
        made["spec"]["storageClassName"] = name_of(storage_class)
        if storage_class.get("volumeBindingMode") != "WaitForFirstConsumer":  # or the volume could be made anywhere
            made["metadata"]["annotations"]["volume.kubernetes.io/selected-node"] = node
    return made


def record(resource: Object, name: str, role: str, data: Model) -> Object:
    content = {"revision": resource["metadata"]["generation"], "data": data.dump()}
    return child(resource, "apps/v1", "ControllerRevision", name, role) | content
