"""What is set aside on each node. It is kept up as objects change, so that a pass costs the same among many models."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from flashover_operator.api.names import KIND, REPLICA, Object, dig, ended, label
from flashover_operator.api.quantities import Amounts, requests
from flashover_operator.api.status import Replica, reserved
from flashover_operator.kube.store import Key, Store

_ByNode = dict[str, Amounts]


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._shares: dict[Key, _ByNode] = {}
        self._total: _ByNode = {}  # of the shares

    def taken(self, key: Key, own: Collection[str]) -> _ByNode:
        """By everything but this resource's replicas, and its pods with these uids."""
        while self._store.changed:
            self._recount(self._store.changed.pop())
        others = (each for each in self._store.children(key) if each["metadata"]["uid"] not in own)
        taken: _ByNode = {}
        for part in self._store.load, self._total, _of_pods(others):
            _add(taken, part)
        _subtract(taken, self._shares.get(key, {}))
        return taken

    def _recount(self, key: Key) -> None:
        """A replica counts from when it is placed, and its pods do not count again."""
        _subtract(self._total, self._shares.pop(key, {}))
        resource = self._store.find({"kind": KIND, "metadata": {"namespace": key[0], "name": key[1]}})
        placed = [Replica.model_validate(each) for each in dig(resource, "status", "placed", default=[])]
        share, ids = reserved(placed), {replica.id for replica in placed}
        _add(share, _of_pods(each for each in self._store.children(key) if label(each, REPLICA) not in ids))
        if share:
            self._shares[key] = share
            _add(self._total, share)


def _of_pods(children: Iterable[Object]) -> _ByNode:
    found: _ByNode = {}
    for each in children:
        if each["kind"] == "Pod" and "nodeName" in each["spec"] and not ended(each):
            _add(found, {each["spec"]["nodeName"]: requests(each["spec"])})
    return found


def _add(total: _ByNode, part: Mapping[str, Amounts]) -> None:
    for node, amounts in part.items():
        total.setdefault(node, Counter()).update(amounts)


def _subtract(total: _ByNode, part: Mapping[str, Amounts]) -> None:
    for node, amounts in part.items():
        total[node] -= amounts
