"""kopf's watches feed the store and queue keys. Workers then reconcile each key from the store, whatever woke it."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import kopf

from flashover_operator.api.names import DEPLOYMENT, KIND, Object, name_of
from flashover_operator.api.values import Values
from flashover_operator.handlers.metrics import Metrics
from flashover_operator.kube.client import KINDS, ApiError, Client, log_in
from flashover_operator.kube.store import Key, Store, owner
from flashover_operator.reconcile.execute import Reconciler

log = logging.getLogger("flashover_operator")

_OURS_ONLY = ("Service", "ControllerRevision", "NetworkPolicy", "PodDisruptionBudget")
_WATCHED = (*_OURS_ONLY, "Pod", "PersistentVolumeClaim", "PersistentVolume", "StorageClass", "Node", KIND)
_WORKERS = 8
_AGAIN = 2.0  # seconds until an unsettled resource is looked at again, for its timers, its progress and free GPUs
_LONGEST_RETRY = 60.0  # seconds
_RELISTING = 120.0  # seconds
_PASSING = (ApiError, aiohttp.ClientError, TimeoutError)


class Controller:
    def __init__(
        self, session: aiohttp.ClientSession, values: Values, account: Path | None, namespace: str | None
    ) -> None:
        self._account, self._namespace = account, namespace
        self._client, self._store = Client(session, account), Store()
        self._reconciler = Reconciler(self._client, self._store, session, values)
        self._metrics = Metrics(self._client, self._store)
        self._queue: asyncio.Queue[Key] = asyncio.Queue()
        self._queued: set[Key] = set()
        self._busy: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._errors: dict[Key, int] = {}

    async def run(self, host: str, port: int) -> None:
        """Return after SIGTERM. No key is reconciled before every kind has been listed."""
        async with self._metrics.serving(host, port):
            while not await self._relist():
                await asyncio.sleep(_AGAIN)
            self._metrics.ready = True
            log.info("Watching %s.", f"the namespace {self._namespace}" if self._namespace else "all namespaces")
            tasks = [
                asyncio.create_task(job) for job in (self._keep_listing(), *(self._work() for _ in range(_WORKERS)))
            ]
            try:
                await self._watch()
            finally:
                for task in tasks:
                    task.cancel()

    async def _watch(self) -> None:
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.scanning.disabled, settings.posting.enabled = True, False

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.ConnectionInfo:
            return log_in(self._account)

        async def note(*, event: Any, param: Any = None, **_: Any) -> None:
            found = event["object"] | {"kind": param, "apiVersion": KINDS[param].api_version}
            before = self._store.find(found)
            news = self._store.remove(found) if event["type"] == "DELETED" else self._store.put(found)
            if news or param != "Node":  # the echo of a pass's own write is what starts the next pass
                self._wake(found)
                self._wake(before or found)

        for kind in _WATCHED:
            api_version, plural = KINDS[kind].api_version, KINDS[kind].plural
            kopf.on.event(api_version, plural, id=kind, param=kind, registry=registry)(note)
            if kind in _OURS_ONLY:
                settings.watching.label_selectors[api_version, plural] = DEPLOYMENT
        namespaces = [self._namespace] if self._namespace else []
        await kopf.operator(
            registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
        )

    async def _keep_listing(self) -> None:
        while True:
            await asyncio.sleep(_RELISTING)
            await self._relist()

    async def _relist(self) -> bool:
        try:
            for kind in _WATCHED:
                query = {"labelSelector": DEPLOYMENT} if kind in _OURS_ONLY else {}
                listing = await self._client.list(kind, self._namespace, **query)
                items = [each | {"kind": kind, "apiVersion": KINDS[kind].api_version} for each in listing["items"]]
                for changed in self._store.replace(kind, items, int(listing["metadata"]["resourceVersion"])):
                    self._wake(changed)
        except _PASSING as error:
            log.warning("Cannot list %s: %s", KINDS[kind].plural, error)
            return False
        return True

    def _wake(self, changed: Object) -> None:
        if changed["kind"] == "Node":
            for resource in self._store.all(KIND):
                self._add((resource["metadata"]["namespace"], name_of(resource)))
        elif key := owner(changed):
            self._add(key)

    def _add(self, key: Key) -> None:
        if key not in self._queued:
            self._queued.add(key)
            if key not in self._busy:
                self._queue.put_nowait(key)

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._queued.remove(key)
            self._busy.add(key)
            with suppress(KeyError):
                self._timers.pop(key).cancel()
            if (delay := await self._reconcile(key)) is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self._add, key)
            self._busy.remove(key)
            if key in self._queued:
                self._queue.put_nowait(key)
            await asyncio.sleep(0)  # a pass that writes nothing never waits, and the watches must get their turn

    async def _reconcile(self, key: Key) -> float | None:
        """Return the seconds until the next pass, if one is due."""
        began = time.monotonic()
        try:
            decision = await self._reconciler.reconcile(key)
        except Exception as error:
            if isinstance(error, ApiError) and error.code in (404, 409):  # the watch is about to bring the news
                return _AGAIN
            log.error("Cannot reconcile %s/%s: %s", *key, error, exc_info=not isinstance(error, _PASSING))
            self._metrics.errors.inc()
            self._errors[key] = self._errors.get(key, 0) + 1
            return min(2.0 ** min(self._errors[key], 10), _LONGEST_RETRY)
        finally:
            self._metrics.passes.observe(time.monotonic() - began)
        self._errors.pop(key, None)
        if decision is None:
            return None
        for event in decision.events:
            log.info("%s/%s: %s: %s", *key, event.reason, event.message)
        for failure in decision.failures:
            self._metrics.failures.labels(failure.reason).inc()
        return None if decision.settled and not self._reconciler.refused(key) else _AGAIN
