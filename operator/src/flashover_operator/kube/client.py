"""The few calls that the operator makes to the API server."""

import json
import logging
import os
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import aiohttp
import kopf

from flashover.spec.errors import SettingsError
from flashover_operator.api.names import API_VERSION, KIND, MANAGER, PLURAL, Object

_TOKEN_LIFE = 300  # seconds for which a token is used before its file is read again; the kubelet renews it
_MEDIA = {"apply": "apply-patch+yaml", "merge": "merge-patch+json", "edit": "json-patch+json"}


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str
    namespaced: bool = True


KINDS = {
    KIND: Kind(API_VERSION, PLURAL),
    "Pod": Kind("v1", "pods"),
    "Service": Kind("v1", "services"),
    "PersistentVolumeClaim": Kind("v1", "persistentvolumeclaims"),
    "ControllerRevision": Kind("apps/v1", "controllerrevisions"),
    "NetworkPolicy": Kind("networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": Kind("policy/v1", "poddisruptionbudgets"),
    "Node": Kind("v1", "nodes", False),
    "PersistentVolume": Kind("v1", "persistentvolumes", False),
    "StorageClass": Kind("storage.k8s.io/v1", "storageclasses", False),
    "Secret": Kind("v1", "secrets"),
    "Event": Kind("v1", "events"),
}


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def refusal(self) -> bool:
        """The object is at fault, and sending it again will not help."""
        return self.code in (400, 403, 413, 422)


def log_in(account: Path | None) -> kopf.ConnectionInfo:
    """With a service account's folder, or else with the kubeconfig."""
    if account is None:
        if found := kopf.login_with_kubeconfig(settings=kopf.OperatorSettings(), logger=logging.getLogger(__name__)):
            return found
        raise SettingsError("There is no kubeconfig. Set KUBECONFIG or, in a pod, pass --service-account.")
    try:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    except KeyError as error:
        raise SettingsError(f"{error.args[0]} is not set. Outside a pod, leave out --service-account.") from None
    return kopf.ConnectionInfo(
        server=f"https://{f'[{host}]' if ':' in host else host}:{port}",
        ca_path=str(account / "ca.crt"),
        token=(account / "token").read_text().strip(),
        expiration=datetime.now(UTC) + timedelta(hours=12),
    )


class Client:
    def __init__(self, session: aiohttp.ClientSession, account: Path | None) -> None:
        self._session, self._account = session, account
        self._login, self._logged_in = log_in(account), time.monotonic()
        self._tls = self._login.as_ssl_context()
        self.writes = 0

    async def list(self, kind: str, namespace: str | None, **query: str) -> Object:
        return await self._call("GET", _path(kind, namespace), query=query)

    async def get(self, like: Object) -> Object | None:
        try:
            return await self._call("GET", _address(like))
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    async def create(self, manifest: Object) -> Object:
        return await self._call("POST", _path(manifest["kind"], manifest["metadata"]["namespace"]), manifest)

    async def patch(self, like: Object, how: str, body: Any, part: str = "") -> Object:
        query = {"fieldManager": MANAGER} | ({"force": "true", "fieldValidation": "Strict"} if how == "apply" else {})
        return await self._call("PATCH", _address(like) + part, body, query, _MEDIA[how])

    async def delete(self, found: Object) -> Object:
        return await self._call("DELETE", _address(found), {"preconditions": {"uid": found["metadata"]["uid"]}})

    async def _call(self, method: str, path: str, body: Any = None, query: Any = None, media: str = "json") -> Object:
        if time.monotonic() - self._logged_in > _TOKEN_LIFE:
            self._login, self._logged_in = log_in(self._account), time.monotonic()
        self.writes += method != "GET"
        async with self._session.request(
            method,
            self._login.server.rstrip("/") + path,
            params=query,
            data=None if body is None else json.dumps(body, ensure_ascii=False).encode(),
            headers=self._login.as_http_headers() | {"Content-Type": f"application/{media}", "User-Agent": MANAGER},
            ssl=self._tls,
        ) as reply:
            text = await reply.text()
        if reply.ok:
            return json.loads(text)
        message = json.loads(text).get("message", text) if reply.content_type == "application/json" else text
        mistyped = (
            "failed to create typed patch object" in message
        )  # the server reports an unknown field as its own fault
        raise ApiError(400 if mistyped else reply.status, message)


def _path(kind: str, namespace: str | None) -> str:
    known = KINDS[kind]
    scope = f"/namespaces/{namespace}" if namespace and known.namespaced else ""
    return f"/{'apis' if '/' in known.api_version else 'api'}/{known.api_version}{scope}/{known.plural}"


def _address(like: Object) -> str:
    return f"{_path(like['kind'], like['metadata'].get('namespace'))}/{like['metadata']['name']}"
