"""The newest known copy of each object. Watches, listings and the answers to the operator's own writes all feed it.

A copy never gives way to an older one, so a pass always sees what the pass before it did.
"""

import time
from collections import defaultdict

from flashover_operator.api.names import DEPLOYMENT, KIND, Object, dig, label, name_of

Key = tuple[str, str]  # a resource's namespace and name

_LATEST_EVENT = 300  # seconds by which a watch may lag


def owner(found: Object) -> Key | None:
    """A child is known by its owner reference or by its label, so that it is still known when one is edited."""
    owners = [each["name"] for each in found["metadata"].get("ownerReferences", []) if each["kind"] == KIND]
    name = name_of(found) if found["kind"] == KIND else owners[0] if owners else label(found, DEPLOYMENT)
    return (namespace, name) if name and (namespace := found["metadata"].get("namespace")) else None


class Store:
    def __init__(self) -> None:
        self._objects: dict[str, dict[str, dict[str, Object]]] = defaultdict(lambda: defaultdict(dict))
        self._children: dict[Key, dict[tuple[str, str], Object]] = {}
        self._gone: dict[str, tuple[int, float]] = {}  # by uid: the last version, and when it went

    def named(self, kind: str, namespace: str = "") -> dict[str, Object]:
        """A copy, which later news leaves as it is."""
        return dict(self._objects[kind].get(namespace, {}))

    def all(self, kind: str) -> list[Object]:
        return [each for names in self._objects[kind].values() for each in names.values()]

    def find(self, like: Object) -> Object | None:
        return self._objects[like["kind"]].get(like["metadata"].get("namespace", ""), {}).get(name_of(like))

    def children(self, key: Key) -> list[Object]:
        return list(self._children.get(key, {}).values())

    def put(self, found: Object) -> bool:
        """Return whether this is news."""
        found, known = _slim(found), self.find(found)
        last, _ = self._gone.get(found["metadata"]["uid"], (0, 0.0))
        if _version(found) <= max(last, _version(known) if known else 0):
            return False
        if known:
            self._unfile(known)
        self._objects[found["kind"]][found["metadata"].get("namespace", "")][name_of(found)] = found
        if found["kind"] != KIND and (key := owner(found)):
            self._children.setdefault(key, {})[found["kind"], name_of(found)] = found
        return not known or _facts(known) != _facts(found)

    def remove(self, found: Object) -> bool:
        """An object that only lost its label leaves a watch in the same way, and may come back."""
        self._gone[found["metadata"]["uid"]] = _version(found), time.monotonic()
        if not (known := self.find(found)) or _version(known) > _version(found):
            return False
        self._unfile(known)
        return True

    def replace(self, kind: str, items: list[Object], version: int) -> list[Object]:
        """Take in a whole listing, which finds what was deleted while a watch was down. Return what changed."""
        there = {each["metadata"]["uid"] for each in items}
        missing = [
            each for each in self.all(kind) if each["metadata"]["uid"] not in there and _version(each) <= version
        ]
        self._gone = {uid: went for uid, went in self._gone.items() if time.monotonic() - went[1] < _LATEST_EVENT}
        return [each for each in missing if self.remove(each)] + [each for each in items if self.put(each)]

    def _unfile(self, known: Object) -> None:
        del self._objects[known["kind"]][known["metadata"].get("namespace", "")][name_of(known)]
        if known["kind"] != KIND and (key := owner(known)):
            del self._children[key][known["kind"], name_of(known)]
            if not self._children[key]:
                del self._children[key]


def _version(found: Object) -> int:
    return int(found["metadata"]["resourceVersion"])


def _facts(found: Object) -> Object:
    return found | {"metadata": found["metadata"] | {"resourceVersion": ""}}


def _slim(found: Object) -> Object:
    """Keep only what decisions read: most of a cluster's pods are of interest for their requests alone."""
    found = found | {"metadata": {key: value for key, value in found["metadata"].items() if key != "managedFields"}}
    if found["kind"] == "Node":
        status = found.get("status", {})
        conditions = [{key: each[key] for key in ("type", "status")} for each in status.get("conditions", [])]
        return found | {"status": {"allocatable": status.get("allocatable", {}), "conditions": conditions}}
    if found["kind"] == "Pod" and not owner(found):
        spec = {key: found["spec"][key] for key in ("nodeName", "overhead") if key in found["spec"]}
        for group in ("containers", "initContainers"):
            spec[group] = [
                {key: c.get(key) for key in ("resources", "restartPolicy")} for c in found["spec"].get(group, [])
            ]
        metadata = {key: found["metadata"][key] for key in ("name", "namespace", "uid", "resourceVersion")}
        return {"kind": "Pod", "metadata": metadata, "spec": spec, "status": {"phase": dig(found, "status", "phase")}}
    return found
