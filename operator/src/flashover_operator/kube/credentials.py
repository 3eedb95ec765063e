"""Logs in with the `kubernetes` package, and lends the same credentials to kopf."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import kopf
import yaml
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.config import ConfigException, load_kube_config, refresh_token
from kubernetes.aio.config.incluster_config import InClusterConfigLoader

from flashover.spec.errors import SettingsError
from flashover_operator.api.names import MANAGER


@asynccontextmanager
async def logged_in(account: Path | None) -> AsyncIterator[ApiClient]:
    """With a service account's folder, or else with the kubeconfig. The package renews either's token."""
    configuration = Configuration()
    configuration.client_go_retries = True
    async with AsyncExitStack() as stack:
        try:
            if account:
                InClusterConfigLoader(str(account / "token"), str(account / "ca.crt")).load_and_set(configuration)
            else:
                loader = await load_kube_config(client_configuration=configuration, persist_config=False)
                if loader._user:
                    stack.callback(asyncio.create_task(refresh_token(loader, configuration)).cancel)
        except (ConfigException, OSError, yaml.YAMLError) as error:
            remedy = (
                "Outside a pod, leave out --service-account."
                if account
                else "Set KUBECONFIG or, in a pod, pass --service-account."
            )
            raise SettingsError(f"Cannot log in to the cluster: {str(error).rstrip('.')}. {remedy}") from None
        # Left to itself, aiohttp would read the proxy's variables and ~/.netrc for each call, in two other threads.
        configuration.proxy = configuration.proxy or _proxy_for(configuration.host)
        configuration.client_session_kwargs = {"trust_env": False}
        client = await stack.enter_async_context(ApiClient(configuration))
        client.user_agent = MANAGER
        yield client


def _proxy_for(server: str) -> str | None:
    address = urlsplit(server)
    return None if proxy_bypass(address.hostname or "") else getproxies().get(address.scheme)


async def for_kopf(configuration: Configuration) -> kopf.ConnectionInfo:
    """kopf asks again when these expire, or when the API server refuses them."""
    scheme, _, token = (await configuration.get_api_key_with_prefix("BearerToken") or "").partition(" ")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        proxy_url=configuration.proxy,
        expiration=datetime.now(UTC) + timedelta(hours=12),
    )
