"""The operator's calls, as the `kubernetes` package's dynamic client takes them. Objects stay plain JSON."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiClient, ApiException
from kubernetes.aio.dynamic import DynamicClient, Resource
from kubernetes.aio.dynamic.exceptions import DynamicApiError, NotFoundError
from kubernetes.aio.utils import retry

from flashover_operator.api.names import API_VERSION, KIND, MANAGER, PLURAL, POOL, POOL_VERSION, Object, name_of

PAGE = 250  # objects in each part of a listing
PASSING = (ApiException, aiohttp.ClientError, TimeoutError)  # what an API server that is away or busy causes
_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)


def _known(api_version: str, kind: str, plural: str, namespaced: bool = True) -> Resource:
    group, _, version = api_version.rpartition("/")
    return Resource("apis" if group else "api", group, version, kind, namespaced, name=plural)


# Listed here, because discovery would fail whenever some unrelated API extension is down.
KINDS = {
    each.kind: each
    for each in (
        _known(API_VERSION, KIND, PLURAL),
        _known("v1", "Pod", "pods"),
        _known("v1", "Service", "services"),
        _known("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
        _known("v1", "ResourceQuota", "resourcequotas"),
        _known("v1", "LimitRange", "limitranges"),
        _known("v1", "Secret", "secrets"),
        _known("v1", "Event", "events"),
        _known("apps/v1", "ControllerRevision", "controllerrevisions"),
        _known("apps/v1", "StatefulSet", "statefulsets"),
        _known("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"),
        _known("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
        _known("coordination.k8s.io/v1", "Lease", "leases"),
        _known(POOL_VERSION, POOL, "inferencepools"),
        _known("v1", "Node", "nodes", False),
        _known("v1", "PersistentVolume", "persistentvolumes", False),
        _known("storage.k8s.io/v1", "StorageClass", "storageclasses", False),
    )
}


def refusal(error: DynamicApiError) -> str | None:
    """The server's words if the object is at fault, so that sending it again will not help."""
    message = error.summary()
    mistyped = "failed to create typed patch object" in message  # the server reports an unknown field as its own fault
    return message if mistyped or error.status in (400, 403, 413, 422) else None


def explain(error: Exception) -> str:
    return error.summary() if isinstance(error, DynamicApiError) else str(error) or type(error).__name__


def typed(kind: str, found: Object) -> Object:
    """The items of a listing do not say what they are."""
    return found | {"kind": kind, "apiVersion": KINDS[kind].group_version}


class Api:
    def __init__(self, client: ApiClient) -> None:
        self._dynamic = DynamicClient(client)
        self._plain: Object = {"serializer": lambda _, data: data, "_request_timeout": _TIMEOUT}
        self.writes = 0

    async def pages(self, kind: str, namespace: str | None, **selectors: str) -> AsyncIterator[Object]:
        token = None
        while True:
            page = await self._dynamic.get(
                KINDS[kind], namespace=namespace, limit=PAGE, _continue=token, **selectors, **self._plain
            )
            yield page
            if not (token := page["metadata"].get("continue")):
                return

    async def get(self, like: Object) -> Object | None:
        try:
            return await self._dynamic.get(KINDS[like["kind"]], **_address(like), **self._plain)
        except NotFoundError:
            return None

    async def create(self, manifest: Object, dry_run: bool = False) -> Object:
        return await self._write(
            lambda: self._dynamic.create(
                KINDS[manifest["kind"]], manifest, dry_run="All" if dry_run else None, **self._options()
            )
        )

    async def apply(self, manifest: Object, part: str = "") -> Object:
        """The body is encoded here: the package would escape an emoji as two halves, which YAML does not allow."""
        body = json.dumps(manifest, ensure_ascii=False).encode()
        return await self._patch(manifest, body, "apply-patch+yaml; charset=utf-8", part, force_conflicts=True)

    async def merge(self, found: Object, patch: Object) -> Object:
        return await self._patch(found, patch, "merge-patch+json")

    async def edit(self, found: Object, operations: list[Object]) -> Object:
        return await self._patch(found, operations, "json-patch+json")

    async def delete(self, found: Object) -> Object:
        body = {"preconditions": {"uid": found["metadata"]["uid"]}}
        return await self._write(
            lambda: self._dynamic.delete(KINDS[found["kind"]], body=body, **_address(found), **self._plain)
        )

    async def _patch(self, like: Object, body: Any, media: str, part: str = "", **more: bool) -> Object:
        path, content_type = KINDS[like["kind"]].path(**_address(like)) + part, f"application/{media}"
        return await self._write(
            lambda: self._dynamic.request("patch", path, body, content_type=content_type, **self._options(), **more)
        )

    def _options(self) -> Object:
        return self._plain | {"field_manager": MANAGER, "query_params": [("fieldValidation", "Strict")]}

    async def _write(self, call: Callable[[], Awaitable[Object]]) -> Object:
        """The package obeys Retry-After by itself only for reads."""
        self.writes += 1
        return await retry.on_retry_after_error(retry.DEFAULT_RETRY_AFTER_BACKOFF, retry.is_retry_after_response, call)


def _address(like: Object) -> Object:
    return {"name": name_of(like), "namespace": like["metadata"].get("namespace")}
