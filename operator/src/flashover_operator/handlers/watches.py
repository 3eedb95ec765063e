"""Keeps the store current. kopf's watches bring each change, and a listing now and then finds what they missed."""

import asyncio
import itertools
import logging
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import kopf
from kubernetes.aio.client import Configuration
from kubernetes.aio.dynamic.exceptions import ForbiddenError, NotFoundError

from flashover_operator.api.names import DEPLOYMENT, KIND, POOL, Object
from flashover_operator.kube.api import KINDS, PAGE, PASSING, Api, explain, typed
from flashover_operator.kube.credentials import for_kopf
from flashover_operator.kube.lease import NAMESPACE_LEASE
from flashover_operator.kube.store import Store

log = logging.getLogger("flashover_operator")

_OURS_ONLY = ("Service", "ControllerRevision", "PodDisruptionBudget", "StatefulSet")
_WHOLE = (
    "NetworkPolicy", "ResourceQuota", "LimitRange", "Pod", "PersistentVolumeClaim", "PersistentVolume", "StorageClass",
    "Node", KIND,
)  # fmt: skip
_RELISTING = 120.0  # seconds, as are the next two
_FRESH = 10.0
_RETRY = 2.0


class _NoHistory(kopf.DiffBaseStorage):
    """kopf would copy each object at each event, to find what changed. A pass compares for itself."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class Watches:
    def __init__(self, api: Api, store: Store, namespace: str | None, wake: Callable[[Object], None]) -> None:
        self._api, self._store, self._namespace, self._wake = api, store, namespace, wake
        self._selectors: dict[str, dict[str, str]] = {kind: {"label_selector": DEPLOYMENT} for kind in _OURS_ONLY}
        if not namespace:
            self._selectors["Lease"] = {"field_selector": f"metadata.name={NAMESPACE_LEASE}"}
        self._selectors |= {kind: {} for kind in _WHOLE}
        self._listed = 0.0

    async def list_all(self) -> None:
        """Return once every kind has been listed. Only one page is in memory at a time."""
        for kind, selectors in self._selectors.items():
            while not await self._list(kind, selectors):
                await asyncio.sleep(_RETRY)
        # The extension may come and go, which no watch outlasts, and no model waits for it.
        await self._list(POOL, {"label_selector": DEPLOYMENT})
        self._listed = time.monotonic()

    async def catch_up(self) -> None:
        """After an outage the watches may lag, and a node that has long been back would be taken for lost."""
        if time.monotonic() - self._listed > _FRESH:
            await self.list_all()

    async def keep_listing(self) -> None:
        while True:
            await asyncio.sleep(_RELISTING)
            await self.list_all()

    async def watch(self, configuration: Configuration, stopping: Callable[[], Awaitable[None]]) -> None:
        """Return after SIGTERM, which first runs `stopping`."""
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.scanning.disabled, settings.posting.enabled = True, False
        settings.persistence.diffbase_storage = _NoHistory()
        settings.persistence.progress_storage = kopf.MultiProgressStorage([])
        settings.watching.chunk_size = PAGE
        settings.queueing.idle_timeout = 0.05  # each object has a worker, which holds all of it for this long
        settings.networking.error_backoffs = itertools.repeat(_RETRY)  # a watch that gave up would never return

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.ConnectionInfo:
            return await for_kopf(configuration)

        @kopf.on.cleanup(registry=registry)
        async def cleanup(**_: Any) -> None:
            await stopping()

        for kind, selectors in self._selectors.items():
            served = KINDS[kind].group_version, KINDS[kind].name
            kopf.on.event(*served, id=kind, param=kind, registry=registry)(self._note)
            if "label_selector" in selectors:
                settings.watching.label_selectors[served] = selectors["label_selector"]
            if "field_selector" in selectors:
                settings.watching.field_selectors[served] = selectors["field_selector"]
        namespaces = [self._namespace] if self._namespace else []
        await kopf.operator(
            registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
        )

    async def _note(self, *, event: Any, param: Any = None, **_: Any) -> None:
        found = typed(param, event["object"])
        before = self._store.find(found)
        news = self._store.remove(found) if event["type"] == "DELETED" else self._store.put(found)
        if news or param != "Node":  # the echo of a pass's own write is what starts the next pass
            self._wake(found)
            self._wake(before or found)

    async def _list(self, kind: str, selectors: dict[str, str]) -> bool:
        there: set[str] = set()
        try:
            async for page in self._api.pages(kind, self._namespace, **selectors):
                for found in (typed(kind, each) for each in page["items"]):
                    there.add(found["metadata"]["uid"])
                    if self._store.put(found):
                        self._wake(found)
            version = int(page["metadata"]["resourceVersion"])
        except PASSING as error:
            if kind != POOL or not isinstance(error, NotFoundError | ForbiddenError):
                log.warning("Cannot list %s: %s", KINDS[kind].name, explain(error))
                return False
            version = sys.maxsize  # the cluster has none for the operator
        for gone in self._store.prune(kind, there, version):
            self._wake(gone)
        return True
