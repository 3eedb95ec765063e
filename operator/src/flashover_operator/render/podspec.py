"""What the pods of engines and jobs share. Each value is an argument or a variable, and no shell sees any."""

import json
from typing import Any

from flashover.checkpoint.gguf.finding import split_location
from flashover_operator.api.names import ROLE, Object
from flashover_operator.api.spec import Source, Spec
from flashover_operator.api.values import Images
from flashover_operator.render.children import child

MODEL, CACHE, LINK, KEY, RESULT = (f"/srv/{name}" for name in ("model", "cache", "link", "key", "result"))
EVERY_ADDRESS = "::"  # of IPv6 and of IPv4
_USER = 65532


def base(image: str, spec: Spec, images: Images) -> Object:
    variables = [each.dump() | ({"value": literal(each.value)} if each.value else {}) for each in spec.env]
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
                "name": "engine",
                "image": image,
                "imagePullPolicy": images.pull_policy,
                "env": merged([{"name": "HOME", "value": "/tmp"}], variables),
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
    mount(body, "tmp", "/tmp", {"emptyDir": {}})
    return body


def pod(resource: Object, name: str, extra: Object, labels: Object, body: Object, node: str) -> Object:
    """The node is named by affinity, so that the scheduler still checks it and binds its volumes."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    body = {key: value for key, value in body.items() if key != "nodeName"}
    body["affinity"] = body.get("affinity", {}) | affinity
    made = child(resource, "v1", "Pod", name, labels[ROLE], labels, extra["annotations"]) | {"spec": body}
    made["metadata"]["labels"] = extra["labels"] | made["metadata"]["labels"]
    return made


def mount(body: Object, name: str, path: str, volume: Object, read_only: bool = False) -> None:
    if read_only and "persistentVolumeClaim" in volume:  # or the kubelet would change the files' group
        volume["persistentVolumeClaim"]["readOnly"] = True
    body.setdefault("volumes", []).append({"name": name} | volume)
    body["containers"][0].setdefault("volumeMounts", []).append(
        {"name": name, "mountPath": path, "readOnly": read_only}
    )


def claim(name: str) -> Object:
    return {"persistentVolumeClaim": {"claimName": name}}


def host(path: str) -> Object:
    return {"hostPath": {"path": path, "type": "Directory"}}


def given(source: Source, stage: int) -> Object:
    return host(split_location(source.host_path)[0]) if source.host_path else claim(source.claim(stage) or "")


def folder(source: Source) -> str:
    """The whole claim is mounted, because a Hugging Face cache's folders link to files outside them."""
    if source.host_path and (wanted := split_location(source.host_path)[1]):  # its other parts lie beside it
        return f"{MODEL}:{wanted}"
    return f"{MODEL}/{source.path}" if source.path else MODEL


def flags(values: Object) -> list[str]:
    words = []
    for key, value in values.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, dict):
            words.append(literal(f"--{name}={json.dumps(value, sort_keys=True)}"))
        elif value is not None:
            words.append(literal(f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"))
    return words


def literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in arguments and variables, and turns `$$` into `$`."""
    return text.replace("$", "$$")


def merged(first: Any, patch: Any, kind: str = "") -> Any:
    if isinstance(first, dict) and isinstance(patch, dict):
        has_one_source = kind in ("env", "volumes")
        if "valueFrom" in patch or (has_one_source and patch.keys() - first.keys()):
            return patch
        return first | {key: merged(first.get(key), value, key) for key, value in patch.items()}
    if isinstance(first, list) and isinstance(patch, list):
        joined = list(first)
        for entry in patch:
            name = entry.get("name") if isinstance(entry, dict) else None
            known = first if kind == "volumeMounts" else joined  # one volume may be mounted twice
            same = [at for at, old in enumerate(known) if name and isinstance(old, dict) and old.get("name") == name]
            if same:
                joined[same[0]] = merged(joined[same[0]], entry, kind)
            else:
                joined.append(entry)
        return joined
    return patch
