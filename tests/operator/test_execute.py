"""A pass, while the watches go on changing the store."""

import asyncio
from itertools import count
from unittest.mock import AsyncMock

from flashover_operator.api.names import API_VERSION, KIND, name_of
from flashover_operator.kube.store import Store
from flashover_operator.reconcile import execute
from tests.operator.world import World


def test_a_pod_that_is_deleted_during_a_pass_is_a_failure_and_is_not_quietly_made_again(monkeypatch):
    world, store, versions, decide = World().settle(), Store(), count(1), execute.decide

    def stored(found, *_):
        return found | {"metadata": {"uid": name_of(found)} | found["metadata"] | {"resourceVersion": next(versions)}}

    def decide_as_it_goes(*given):
        store.remove(stored(lost))
        return decide(*given)

    nodes, lost = [each | {"kind": "Node"} for each in world.nodes.values()], world.pods[0]
    for each in world.resource | {"apiVersion": API_VERSION, "kind": KIND}, *nodes, *world.objects.values():
        store.put(stored(each))
    api = AsyncMock(**{"apply.side_effect": stored, "merge.side_effect": stored, "delete.return_value": {}})
    reconciler = execute.Reconciler(api, store, None, world.values, None)
    monkeypatch.setattr(execute, "decide", decide_as_it_goes)
    monkeypatch.setattr(execute.Inquiry, "refresh", AsyncMock())  # no pod is there to be asked

    assert asyncio.run(reconciler.reconcile(("ai", "qwen"))).status.ready_replicas == 1
    assert not store.find(lost)
    failures = asyncio.run(reconciler.reconcile(("ai", "qwen"))).failures
    assert [(each.reason, each.stage) for each in failures] == [("Deleted", 0)]
