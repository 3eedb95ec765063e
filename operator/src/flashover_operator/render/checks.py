"""The pod that rehearses an engine's start without its cards, while the replica that it will replace still serves."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy

from flashover_operator.api.names import GROUP, REPLICA, ROLE, STAGE, Object, dig, digest, label, name_of
from flashover_operator.render import affinity

NOT_FOR_A_REHEARSAL = ("ports", "startupProbe", "livenessProbe", "readinessProbe", "lifecycle", "resizePolicy")
OF_THE_POD = ("hostname", "subdomain", "topologySpreadConstraints", "resources")


def check_pod(engine: Object, old: Sequence[Object], held: Collection[str], whole: bool) -> Object:
    """It has the engine's images, secrets, volumes and arguments, and asks for next to nothing of a node that is full.

    It runs beside the `old` pods, so it leaves out their resource claims and the claims that they have `held`. Unless
    it is `whole`, the engine only has to run.
    """
    pod = deepcopy(engine)
    body, metadata = pod["spec"], pod["metadata"]
    for container in body["containers"] + body.get("initContainers", []):
        container["resources"] = {"requests": {"cpu": "0", "memory": "1Mi"}}
        for key in NOT_FOR_A_REHEARSAL:
            container.pop(key, None)
    for key in OF_THE_POD:
        body.pop(key, None)
    tried = [each for other in old for each in other["spec"].get("resourceClaims", [])]
    if untried := [each for each in body.pop("resourceClaims", []) if each not in tried]:
        body["resourceClaims"] = untried
    # The engine will not meet the old pods. A term about its own replica or stage would lose that key here.
    terms = affinity.repelling(body)
    terms[:] = [each for each in terms if {REPLICA, STAGE}.isdisjoint(each.get("matchLabelKeys") or ())]
    affinity.exempt(body, REPLICA, {replica for each in old if (replica := label(each, REPLICA))})
    for at, volume in enumerate(body["volumes"]):
        if dig(volume, "persistentVolumeClaim", "claimName") in held:
            body["volumes"][at], whole = {"name": volume["name"], "emptyDir": {}}, False
    body["containers"][0]["args"].append("--dry-run" if whole else "--help")
    # The gate never opens, so no Service that selects the user's labels sends requests here.
    body["readinessGates"] = [{"conditionType": f"{GROUP}/never"}]
    body |= {"restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 1}
    owner = metadata["ownerReferences"][0]["name"]
    metadata["name"] = f"{owner}-check-{digest(name_of(engine), body, length=6)}"
    labels = {key: value for key, value in metadata["labels"].items() if key not in (REPLICA, STAGE)}
    metadata["labels"] = labels | {ROLE: "check"}
    return pod


def past_the_scheduler(check: Object, node: str) -> Object:
    """For a node from which the scheduler would keep it for ever."""
    return check | {"spec": check["spec"] | {"nodeName": node}}


def secrets_of(body: Object) -> Iterator[str]:
    """The secrets without which a pod cannot start."""
    found = []
    for volume in body.get("volumes", []):
        found += [
            volume.get("secret"),
            *(each.get("secret") for each in dig(volume, "projected", "sources", default=[])),
        ]
    for container in body["containers"] + body.get("initContainers", []):
        found += [dig(each, "valueFrom", "secretKeyRef") for each in container.get("env", [])]
        found += [each.get("secretRef") for each in container.get("envFrom", [])]
    for each in found:
        if each and not each.get("optional") and (name := each.get("secretName") or each.get("name")):
            yield name


def secret_probe(resource: Object, name: str) -> Object:
    """An empty secret, which is only ever sent in a dry run."""
    metadata = {"name": name, "namespace": resource["metadata"]["namespace"]}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
