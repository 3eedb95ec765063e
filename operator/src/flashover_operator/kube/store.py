"""The newest known copy of each object. Watches, listings and the answers to the operator's own writes all feed it.

A copy never gives way to an older one, so a pass always sees what the pass before it did.
"""

import time
from collections import Counter, defaultdict

from flashover_operator.api.names import DEPLOYMENT, KIND, Object, dig, ended, label, name_of, owned
from flashover_operator.api.quantities import Amounts, requests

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
        self.load: dict[str, Amounts] = {}  # by node: what the pods of no resource ask for
        self.changed: set[Key] = set()  # those with news of the resource or its pods, until the reader takes them out
        self._foreign: dict[str, dict[str, Object]] = defaultdict(dict)

    def named(self, kind: str, namespace: str = "") -> dict[str, Object]:
        """A copy, which later news leaves as it is."""
        return dict(self._objects[kind].get(namespace, {}))

    def all(self, kind: str) -> list[Object]:
        return [each for names in self._objects[kind].values() for each in names.values()]

    def find(self, like: Object) -> Object | None:
        return self._objects[like["kind"]].get(like["metadata"].get("namespace", ""), {}).get(name_of(like))

    def children(self, key: Key) -> list[Object]:
        return list(self._children.get(key, {}).values())

    def foreign_policies(self, namespace: str) -> dict[str, Object]:
        """The network policies that no resource owns. Each replica has one besides, so those are many."""
        return dict(self._foreign.get(namespace, {}))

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
        self._note(found)
        if found["kind"] == "NetworkPolicy" and not owned(found):
            self._foreign[found["metadata"]["namespace"]][name_of(found)] = found
        if "load" in found:
            self.load.setdefault(found["node"], Counter()).update(found["load"])
        return not known or _facts(known) != _facts(found)

    def remove(self, found: Object) -> bool:
        """An object that only lost its label leaves a watch in the same way, and may come back."""
        self._gone[found["metadata"]["uid"]] = _version(found), time.monotonic()
        if not (known := self.find(found)) or _version(known) > _version(found):
            return False
        self._unfile(known)
        return True

    def prune(self, kind: str, there: set[str], version: int) -> list[Object]:
        """Remove and return what a listing lacks, and so was deleted while a watch was down. `there` has uids."""
        missing = [
            each for each in self.all(kind) if each["metadata"]["uid"] not in there and _version(each) <= version
        ]
        self._gone = {uid: went for uid, went in self._gone.items() if time.monotonic() - went[1] < _LATEST_EVENT}
        return [each for each in missing if self.remove(each)]

    def _note(self, found: Object) -> None:
        if found["kind"] in (KIND, "Pod") and (key := owner(found)):
            self.changed.add(key)

    def _unfile(self, known: Object) -> None:
        self._note(known)
        if known["kind"] == "NetworkPolicy":
            self._foreign[known["metadata"]["namespace"]].pop(name_of(known), None)
        del self._objects[known["kind"]][known["metadata"].get("namespace", "")][name_of(known)]
        if "load" in known:
            self.load[known["node"]] -= known["load"]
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
        metadata = {key: found["metadata"][key] for key in ("name", "namespace", "uid", "resourceVersion")}
        node = None if ended(found) else dig(found, "spec", "nodeName")
        return {"kind": "Pod", "metadata": metadata} | ({"node": node, "load": requests(found["spec"])} if node else {})
    return found
