"""Gathers the observations for a pass, and sends what its decision changes. What is already right costs no call."""

import asyncio
import secrets
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import aiohttp
from kubernetes.aio.dynamic.exceptions import ConflictError, DynamicApiError, NotFoundError

from flashover_operator.api.names import (
    APPLIED,
    KIND,
    MANAGER,
    POOL,
    ROLE,
    Object,
    deleting,
    dig,
    digest,
    label,
    name_of,
)
from flashover_operator.api.values import Values
from flashover_operator.kube.api import Api, refusal
from flashover_operator.kube.store import Key, Store, owner
from flashover_operator.reconcile.decide import Decision, decide
from flashover_operator.reconcile.inquiry import Inquiry
from flashover_operator.reconcile.ledger import Ledger
from flashover_operator.reconcile.observed import Observed
from flashover_operator.reconcile.report import Event
from flashover_operator.render.children import link_secret

_EDITABLE = ("Service", "NetworkPolicy", "PodDisruptionBudget", "StatefulSet", POOL)
_NO_POOLS = "the cluster lacks the Gateway API's inference extension. Install it, or remove service.inferencePool."


class _NameTaken(Exception):
    pass


@dataclass
class _Memory:
    """What one pass leaves for the next. Losing it costs only a pass."""

    inquiry: Inquiry
    refusals: dict[tuple[str, str], str] = field(default_factory=dict)


class Reconciler:
    def __init__(
        self, api: Api, store: Store, session: aiohttp.ClientSession, values: Values, home: str | None
    ) -> None:
        self._api, self._store, self._session, self._values, self._home = api, store, session, values, home
        self._memories: dict[Key, _Memory] = {}
        self._ledger = Ledger(store)
        self._deciding = asyncio.Lock()  # two resources must not be given the same GPU

    async def reconcile(self, key: Key) -> Decision | None:
        memory = self._memories.setdefault(key, _Memory(Inquiry(self._api, self._session)))
        await memory.inquiry.refresh()
        async with self._deciding:
            resource = self._store.named(KIND, key[0]).get(key[1])
            if not resource or deleting(resource):
                del self._memories[key]
                return None
            seen = self._observe(key, resource, memory)
            decision = await asyncio.to_thread(decide, seen, self._values)
            # A status names only records that exist, and no pod is made or ended before the status says why.
            for record in (each for each in decision.wanted if each["kind"] == "ControllerRevision"):
                await self._keep(record)
            await self._write_status(resource, decision.status.dump())
        for event in decision.events:
            await self._tell(resource, event)
        memory.inquiry.questions, memory.refusals = decision, {}
        for found, patch in decision.patches:
            with suppress(DynamicApiError):  # the pod is then deleted instead
                await self._send(self._api.merge(found, patch))
        for child in decision.unwanted:
            await self._delete(child)
        pods = seen.own("Pod")
        for child in decision.wanted:
            if child["kind"] == "Pod" and name_of(child) in pods and not self._store.find(child):
                continue  # it has gone since the decision, and a new one in its place would hide that from the next
            try:
                if _needs_link(child) and not self._store.find(child):
                    await self._make_link(resource)
                await self._keep(child)
            except _NameTaken as error:
                memory.refusals[child["kind"], name_of(child)] = str(error)
            except DynamicApiError as error:
                unknown = child["kind"] == POOL and isinstance(error, NotFoundError)
                if not (words := _NO_POOLS if unknown else refusal(error)):
                    raise
                memory.refusals[child["kind"], name_of(child)] = words
        return decision

    def refused(self, key: Key) -> bool:
        return key in self._memories and bool(self._memories[key].refusals)

    def _observe(self, key: Key, resource: Object, memory: _Memory) -> Observed:
        store, uid = self._store, resource["metadata"]["uid"]
        # What an earlier resource of this name owned is the garbage collector's.
        own = [each for each in store.children(key) if uid in (_owners(each) or [uid])]
        return Observed(
            resource=resource,
            now=datetime.now(UTC).replace(microsecond=0),
            children=own,
            nodes=store.named("Node"),
            taken=self._ledger.taken(key, {each["metadata"]["uid"] for each in own}),
            claims=store.named("PersistentVolumeClaim", key[0]),
            volumes=store.named("PersistentVolume"),
            classes=store.named("StorageClass"),
            health=memory.inquiry.health,
            refusals=memory.refusals,
            notes=memory.inquiry.notes,
            verdicts=memory.inquiry.verdicts,
            secrets=memory.inquiry.secrets,
            quotas=store.named("ResourceQuota", key[0]),
            limit_ranges=store.named("LimitRange", key[0]),
            policies=store.foreign_policies(key[0]),
            home=self._home,
            routers=[each for each in store.children(key) if each["kind"] == "Pod" and label(each, ROLE) == "router"],
        )

    async def _write_status(self, resource: Object, status: Object) -> None:
        if status != resource.get("status"):
            metadata = {key: resource["metadata"][key] for key in ("name", "namespace", "resourceVersion")}
            body = {"apiVersion": resource["apiVersion"], "kind": KIND, "metadata": metadata, "status": status}
            await self._send(self._api.apply(body, "/status"))

    async def _keep(self, wanted: Object) -> None:
        found = self._store.find(wanted)
        if wanted["kind"] in _EDITABLE:
            await self._keep_whole(wanted, found)
        elif not found:
            await self._send(self._api.apply(wanted))
        elif not deleting(found):  # little of a pod, a claim or a record can be edited
            patch = {"metadata": {key: wanted["metadata"][key] for key in ("labels", "annotations", "ownerReferences")}}
            if wanted["kind"] == "PersistentVolumeClaim":
                patch["spec"] = {"resources": wanted["spec"]["resources"]}
            if not _matches(found, patch):
                await self._send(self._api.merge(found, patch))

    async def _keep_whole(self, wanted: Object, found: Object | None) -> None:
        stamp = {"annotations": wanted["metadata"]["annotations"] | {APPLIED: digest(wanted)}}
        wanted = wanted | {"metadata": wanted["metadata"] | stamp}
        # The server and webhooks rewrite a pod's template, so of that only the stamp can be compared.
        spec = {"replicas": wanted["spec"]["replicas"]} if wanted["kind"] == "StatefulSet" else wanted["spec"]
        if found and _matches(found, wanted | {"spec": spec}):
            return
        found = found or await self._api.get(wanted)
        if found and owner(found) != owner(wanted):
            raise _NameTaken("something else has its name. Delete that, or rename this resource.")
        if found and (wrong := [key for key in spec if not _matches(found["spec"].get(key), spec[key], key)]):
            # An apply would leave the ports and rules that others added. A Service also has fields that are theirs.
            shared = found["kind"] in ("Service", "StatefulSet")
            edits = {f"/spec/{key}": spec[key] for key in wrong} if shared else {"/spec": spec}
            edit = [{"op": "add", "path": path, "value": value} for path, value in edits.items()]
            await self._send(self._api.edit(found, edit))
        await self._send(self._api.apply(wanted))

    async def _make_link(self, resource: Object) -> None:
        """The operator may create secrets and may not read them, so it learns that this one exists by trying."""
        with suppress(ConflictError):
            await self._api.create(link_secret(resource, secrets.token_hex(32)))

    async def _delete(self, child: Object) -> None:
        try:
            answer = await self._api.delete(child)
        except (NotFoundError, ConflictError):
            answer = {}
        if dig(answer, "metadata", "deletionTimestamp"):
            self._store.put(answer)
        else:
            self._store.remove(child)

    async def _tell(self, resource: Object, event: Event) -> None:
        about = {key: resource["metadata"][key] for key in ("name", "namespace", "uid")}
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        with suppress(DynamicApiError):  # an event is not worth a second pass
            await self._api.create(
                {
                    "apiVersion": "v1",
                    "kind": "Event",
                    "metadata": {"generateName": f"{about['name']}-", "namespace": about["namespace"]},
                    "involvedObject": {"apiVersion": resource["apiVersion"], "kind": KIND} | about,
                    "type": "Warning" if event.warning else "Normal",
                    "reason": event.reason,
                    "message": event.message,
                    "source": {"component": MANAGER},
                    "firstTimestamp": now,
                    "lastTimestamp": now,
                    "count": 1,
                }
            )

    async def _send(self, call: Awaitable[Object]) -> None:
        self._store.put(await call)


def _needs_link(child: Object) -> bool:
    return any(each.get("name") == "link" for each in dig(child, "spec", "volumes", default=[]))


def _owners(child: Object) -> list[str]:
    return [each["uid"] for each in child["metadata"].get("ownerReferences", [])]


def _matches(found: Any, wanted: Any, key: str = "") -> bool:
    """Others may add fields, but not to a list or a selector."""
    if isinstance(wanted, dict) and not key.lower().endswith("selector"):
        return all(_matches((found or {}).get(name), value, name) for name, value in wanted.items())
    if isinstance(wanted, list):
        return len(found or []) == len(wanted) and all(map(_matches, found or [], wanted))
    return found == wanted
