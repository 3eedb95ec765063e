"""The pods of engines."""

from copy import deepcopy
from dataclasses import dataclass

from flashover.spec.settings import Settings
from flashover_operator.api.names import PORT, REPLICA, ROLE, STAGE, Object, name_of
from flashover_operator.api.quantities import mebibytes
from flashover_operator.api.records import Revision, Template
from flashover_operator.api.spec import Spec
from flashover_operator.api.status import Replica
from flashover_operator.api.values import Images, NodeType
from flashover_operator.render import affinity, podspec
from flashover_operator.render.children import link_name, peers_name
from flashover_operator.render.podspec import CACHE, EVERY_ADDRESS, KEY, LINK, MODEL

_UNROUTING = 3  # seconds for proxies to hear that a pod is ending, before it begins to refuse requests
_EXITING = 20  # seconds
_ERRANDS = ("inspect", "download", "lend", "check")  # roles that must be able to run on an engine's node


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
        "host": EVERY_ADDRESS,
        "port": PORT,
        "cache_dir": CACHE,
        "served_model_name": engine.served_model_name or source.hugging_face or ("demo" if source.demo else name),
        "drain_timeout": engine.drain_timeout,
        "chat_template": engine.chat_template,
        "hf_overrides": engine.hf_overrides or None,
        "api_key_file": f"{KEY}/key" if spec.api_key_secret else None,
    }
    memory, cards = mebibytes(pod.memory), {pod.kind.resource: str(pod.gpus)} if pod.kind.resource else {}
    body = podspec.base(images.reference(pod.kind.image), spec, images)
    body["containers"][0] |= {
        "command": ["flashover", "serve"],
        "args": [podspec.literal("demo" if source.demo else podspec.folder(source)), *podspec.flags(flags)],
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
    podspec.mount(
        body, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": mebibytes(pod.shared_memory)}}
    )
    if key := spec.api_key_secret:
        podspec.mount(
            body, "key", KEY, {"secret": {"secretName": key.name, "items": [{"key": key.key, "path": "key"}]}}
        )
    overrides = spec.pod_overrides
    return Template(
        node_type=pod.node_type, metadata=overrides.metadata.dump(), spec=podspec.merged(body, overrides.spec.dump())
    )


def engine_pod(
    resource: Object, revision: Revision, replica: Replica, stage: int, weights: str, own_cache: str
) -> Object:
    """The last two name the operator's own claims on the stage's node, whether or not the revision uses them."""
    template, node, cache = revision.templates[stage], replica.seats[stage].node, revision.cache
    body, name = deepcopy(template.spec), replica.pod_name(name_of(resource), stage)
    if revision.files:
        podspec.mount(body, "model", MODEL, podspec.claim(weights), read_only=True)
    elif not revision.source.demo:
        podspec.mount(body, "model", MODEL, podspec.given(revision.source, stage), read_only=True)
    volume = podspec.host(cache.host_path) if cache.host_path else podspec.claim(cache.claim_name or own_cache)
    podspec.mount(body, "cache", CACHE, volume)
    body |= {"restartPolicy": "Never", "hostname": name}  # a stage cannot rejoin, so only whole replicas restart
    affinity.exempt(body, ROLE, _ERRANDS)
    if len(replica.seats) > 1:
        body["subdomain"] = peers_name(resource)
        leader = replica.pod_name(name_of(resource), 0)
        link = {
            "nnodes": len(replica.seats),
            "node_rank": stage,
            "master_addr": f"{leader}.{peers_name(resource)}.{resource['metadata']['namespace']}.svc",
            "link_secret_file": f"{LINK}/secret",
        }
        body["containers"][0]["args"] += podspec.flags(link)
        podspec.mount(body, "link", LINK, {"secret": {"secretName": link_name(resource)}})
    return podspec.pod(
        resource, name, template.metadata, {ROLE: "engine", REPLICA: replica.id, STAGE: str(stage)}, body, node
    )


def _probe(path: str, period: int, failures: int) -> Object:
    get = {"path": path, "port": "http"}
    return {"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
