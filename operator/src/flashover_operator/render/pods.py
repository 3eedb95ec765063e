"""The pods of engines and jobs. Every value is an argument or a variable of its own, and no shell sees any."""

import json
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from flashover.spec.settings import Settings
from flashover_operator.api.names import PORT, REPLICA, ROLE, STAGE, Object, digest, name_of
from flashover_operator.api.quantities import mebibytes
from flashover_operator.api.records import Revision, Template
from flashover_operator.api.spec import Source, Spec
from flashover_operator.api.status import Replica
from flashover_operator.api.values import Images, NodeType
from flashover_operator.render.children import cache_name, child, link_name, peers_name, weights_name

MODEL, CACHE, LINK, KEY, RESULT = (f"/srv/{name}" for name in ("model", "cache", "link", "key", "result"))
_USER = 65532
_UNROUTING = 3  # seconds for proxies to hear that a pod is ending, before it begins to refuse requests
_EXITING = 20  # seconds
_FOR_JOBS_TOO = (
    "securityContext", "serviceAccountName", "imagePullSecrets", "priorityClassName", "dnsConfig", "dnsPolicy",
    "hostAliases",
)  # fmt: skip


@dataclass(frozen=True)
class Sizing:
    """What the plan needs of one pod. Sizes are bytes."""

    node_type: str
    kind: NodeType
    gpus: int
    memory: int
    shared_memory: int
    capped: bool  # a limit would also cap the page cache, which is where file rows of the PLE table live


def engine_template(name: str, spec: Spec, settings: Settings, pod: Sizing, images: Images) -> Template:
    engine, source = spec.engine, spec.model
    flags: Object = {key: value for key, value in vars(settings).items() if value != getattr(Settings, key)}
    flags |= {
        "host": "0.0.0.0",
        "port": PORT,
        "cache_dir": CACHE,
        "served_model_name": engine.served_model_name or source.hugging_face or ("demo" if source.demo else name),
        "drain_timeout": engine.drain_timeout,
        "chat_template": engine.chat_template,
        "hf_overrides": json.dumps(engine.hf_overrides, sort_keys=True) if engine.hf_overrides else None,
        "api_key_file": f"{KEY}/key" if spec.api_key_secret else None,
    }
    memory, cards = mebibytes(pod.memory), {pod.kind.resource: str(pod.gpus)} if pod.kind.resource else {}
    body = _pod_spec("engine", images.reference(pod.kind.image), spec, images)
    body["containers"][0] |= {
        "command": ["flashover", "serve"],
        "args": [_literal("demo" if source.demo else _folder(source)), *_flags(flags)],
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": {
            "requests": {"cpu": str(pod.gpus) if pod.kind.cards else "100m", "memory": memory} | cards,
            "limits": ({"memory": memory} if pod.capped else {}) | cards,
        },
        # /live follows the engine's own view of progress, so none of these limits the length of a load.
        "startupProbe": _probe("/live", period=1, failures=300) | {"terminationGracePeriodSeconds": _EXITING},
        "livenessProbe": _probe("/live", period=10, failures=3) | {"terminationGracePeriodSeconds": _EXITING},
        "readinessProbe": _probe("/health", period=1, failures=2),
        "lifecycle": {"preStop": {"sleep": {"seconds": _UNROUTING}}},
    }
    body |= {
        "terminationGracePeriodSeconds": _UNROUTING + engine.drain_timeout + _EXITING,
        "tolerations": pod.kind.tolerates,
    }
    if pod.kind.runtime_class_name:
        body["runtimeClassName"] = pod.kind.runtime_class_name
    _mount(body, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": mebibytes(pod.shared_memory)}})
    if key := spec.api_key_secret:
        _mount(body, "key", KEY, {"secret": {"secretName": key.name, "items": [{"key": key.key, "path": "key"}]}})
    overrides = spec.pod_overrides
    return Template(
        node_type=pod.node_type, metadata=overrides.metadata.dump(), spec=_merged(body, overrides.spec.dump())
    )


def engine_pod(resource: Object, revision: Revision, replica: Replica, stage: int) -> Object:
    template, node, cache = revision.templates[stage], replica.seats[stage].node, revision.cache
    body, name = deepcopy(template.spec), replica.pod_name(name_of(resource), stage)
    if revision.files:
        _mount(body, "model", MODEL, _claim(weights_name(resource, revision.files, node)), read_only=True)
    elif not revision.source.demo:
        _mount(body, "model", MODEL, _given(revision.source, stage), read_only=True)
    volume = _host(cache.host_path) if cache.host_path else _claim(cache.claim_name or cache_name(resource, node))
    _mount(body, "cache", CACHE, volume)
    body |= {"restartPolicy": "Never", "hostname": name}  # a stage cannot rejoin, so only whole replicas restart
    if len(replica.seats) > 1:
        body["subdomain"] = peers_name(resource)
        leader = replica.pod_name(name_of(resource), 0)
        link = {
            "nnodes": len(replica.seats),
            "node_rank": stage,
            "master_addr": f"{leader}.{peers_name(resource)}.{resource['metadata']['namespace']}.svc",
            "link_secret_file": f"{LINK}/secret",
        }
        body["containers"][0]["args"] += _flags(link)
        _mount(body, "link", LINK, {"secret": {"secretName": link_name(resource)}})
    return _pod(resource, name, template.metadata, {ROLE: "engine", REPLICA: replica.id, STAGE: str(stage)}, body, node)


def inspection_pod(resource: Object, spec: Spec, node: str, tolerations: list[Object], images: Images) -> Object:
    source, body = spec.model, _job_spec(spec, spec.model, tolerations, images)
    if source.hugging_face:
        arguments = _flags({"repository": source.hugging_face, "revision": source.revision})
    else:
        arguments = _flags({"folder": _folder(source)})
        _mount(body, "model", MODEL, _given(source, 0), read_only=True)
    return _job(resource, spec, "inspect", arguments, body, node)


def download_pod(resource: Object, spec: Spec, revision: Revision, stage: int, node: str, images: Images) -> Object:
    """The spec's own token and mirror are used while it names the same files, so that a correction takes effect."""
    source = spec.model if spec.model.identity == revision.inspected else revision.source
    body = _job_spec(spec, source, revision.templates[stage].spec["tolerations"], images)
    _mount(body, "model", MODEL, _claim(weights_name(resource, revision.files or "", node)))
    flags = {"repository": source.hugging_face, "revision": revision.commit, "folder": MODEL, "host": "0.0.0.0"}
    return _job(resource, spec, "download", _flags(flags), body, node)


def _job_spec(spec: Spec, source: Source, tolerations: list[Object], images: Images) -> Object:
    body = _pod_spec("job", images.reference("operator"), spec, images)
    body |= {"tolerations": tolerations, "terminationGracePeriodSeconds": 1}
    container = body["containers"][0]
    container["resources"] = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "2Gi"}}
    container["env"].append({"name": "HF_HUB_DISABLE_TELEMETRY", "value": "1"})
    if source.mirror:
        container["env"].append({"name": "HF_ENDPOINT", "value": _literal(source.mirror.rstrip("/"))})
    if source.token_secret:
        container["env"].append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": source.token_secret.dump()}})
    return body


def _job(resource: Object, spec: Spec, role: str, arguments: list[str], body: Object, node: str) -> Object:
    """The kubelet retries a job, with its own back-off. Any change gives it a new name, and so a new pod."""
    body["containers"][0] |= {"command": ["flashover-operator", role], "args": [*arguments, f"--result={RESULT}"]}
    overrides = spec.pod_overrides.spec.dump()
    for key in _FOR_JOBS_TOO:
        body = _merged(body, {key: overrides[key]} if key in overrides else {})
    name = f"{name_of(resource)}-{role}-{digest(resource['metadata']['uid'], body, node, length=6)}"
    body["restartPolicy"] = "OnFailure"
    return _pod(resource, name, spec.pod_overrides.metadata.dump(), {ROLE: role}, body, node)


def _pod_spec(container: str, image: str, spec: Spec, images: Images) -> Object:
    variables = [each.dump() | ({"value": _literal(each.value)} if each.value else {}) for each in spec.env]
    body = {
        "enableServiceLinks": False,  # a Service named flashover would otherwise set FLASHOVER_PORT
        "automountServiceAccountToken": False,
        "imagePullSecrets": [{"name": name} for name in images.pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [
            {
                "name": container,
                "image": image,
                "imagePullPolicy": images.pull_policy,
                "env": _merged([{"name": "HOME", "value": "/tmp"}], variables),
                "securityContext": {
                    "allowPrivilegeEscalation": False,
                    "readOnlyRootFilesystem": True,
                    "capabilities": {"drop": ["ALL"]},
                },
                "terminationMessagePath": RESULT,
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }
        ],
    }
    _mount(body, "tmp", "/tmp", {"emptyDir": {}})
    return body


def _pod(resource: Object, name: str, extra: Object, labels: Object, body: Object, node: str) -> Object:
    """The node is named by affinity, so that the scheduler still checks it and binds its volumes."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    body = {key: value for key, value in body.items() if key != "nodeName"}
    body["affinity"] = body.get("affinity", {}) | affinity
    pod = child(resource, "v1", "Pod", name, labels[ROLE], labels, extra["annotations"]) | {"spec": body}
    pod["metadata"]["labels"] = extra["labels"] | pod["metadata"]["labels"]
    return pod


def _mount(body: Object, name: str, path: str, volume: Object, read_only: bool = False) -> None:
    if read_only and "persistentVolumeClaim" in volume:  # or the kubelet would change the files' group
        volume["persistentVolumeClaim"]["readOnly"] = True
    body.setdefault("volumes", []).append({"name": name} | volume)
    body["containers"][0].setdefault("volumeMounts", []).append(
        {"name": name, "mountPath": path, "readOnly": read_only}
    )


def _claim(name: str) -> Object:
    return {"persistentVolumeClaim": {"claimName": name}}


def _host(path: str) -> Object:
    return {"hostPath": {"path": path, "type": "Directory"}}


def _given(source: Source, stage: int) -> Object:
    return _host(source.host_path) if source.host_path else _claim(source.claim(stage) or "")


def _folder(source: Source) -> str:
    """The whole claim is mounted, because a Hugging Face cache's folders link to files outside them."""
    return f"{MODEL}/{source.path}" if source.path else MODEL


def _probe(path: str, period: int, failures: int) -> Object:
    get = {"path": path, "port": "http"}
    return {"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}


def _flags(values: Object) -> list[str]:
    flags = []
    for key, value in values.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags.append(_literal(f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"))
    return flags


def _literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in arguments and variables, and turns `$$` into `$`."""
    return text.replace("$", "$$")


def _merged(base: Any, patch: Any, kind: str = "") -> Any:
    if isinstance(base, dict) and isinstance(patch, dict):
        has_one_source = kind in ("env", "volumes")
        if "valueFrom" in patch or (has_one_source and patch.keys() - base.keys()):
            return patch
        return base | {key: _merged(base.get(key), value, key) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(patch, list):
        merged = list(base)
        for entry in patch:
            name = entry.get("name") if isinstance(entry, dict) else None
            known = base if kind == "volumeMounts" else merged  # one volume may be mounted twice
            same = [at for at, old in enumerate(known) if name and isinstance(old, dict) and old.get("name") == name]
            if same:
                merged[same[0]] = _merged(merged[same[0]], entry, kind)
            else:
                merged.append(entry)
        return merged
    return patch
