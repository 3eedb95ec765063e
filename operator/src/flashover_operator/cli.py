"""The flashover-operator command. Each subcommand imports only what it needs, so that a job starts quickly."""

import errno
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
import yaml
from pydantic import ValidationError

from flashover.checkpoint.files import read_small
from flashover.spec.errors import FlashoverError, SettingsError
from flashover_operator.api import schemas
from flashover_operator.api.names import PORT
from flashover_operator.api.values import Values

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, help="Runs Flashover on Kubernetes."
)

_Result = Annotated[Path, typer.Option(help="Where the result is written.")]
_Host = Annotated[str, typer.Option(help="The address to listen on.")]
_OfS3 = Annotated[str | None, typer.Option(help="For S3.")]
_LINK_SECRET = "Holds the secret that a lender and its borrowers share."
_REPOSITORY = "As owner/name on Hugging Face, or as s3://BUCKET/FOLDER."


@app.command()
def run(
    values: Annotated[str | None, typer.Option(help="The chart's values, as YAML or JSON.", metavar="FILE")] = None,
    namespace: Annotated[str | None, typer.Option(help="The one namespace to watch. Left out, all.")] = None,
    service_account: Annotated[
        Path | None, typer.Option(help="A pod's token folder. Left out, the kubeconfig.")
    ] = None,
    home: Annotated[
        str | None, typer.Option(help="The namespace of the operator's pod, which network policies then admit.")
    ] = None,
    host: _Host = "127.0.0.1",
    port: Annotated[int, typer.Option(help="For /metrics and the probes.")] = 8080,
) -> None:
    """Reconcile ModelDeployments until stopped."""
    import asyncio

    import aiohttp

    from flashover_operator.handlers.controller import Controller
    from flashover_operator.kube.credentials import logged_in

    try:
        chosen = Values.model_validate(yaml.safe_load(read_small(values, "values file")) or {} if values else {})
    except (ValidationError, yaml.YAMLError) as error:
        raise SettingsError(f"{values} does not hold valid values. Correct it. {error}") from None

    for fault in filter(None, (kind.fault(name) for name, kind in chosen.node_types.items())):
        logging.getLogger("flashover_operator").error("%s", fault)

    async def control() -> None:
        async with logged_in(service_account) as client, aiohttp.ClientSession() as session:
            await Controller(client, session, chosen, namespace, home).run(host, port)

    asyncio.run(control())


@app.command()
def inspect(
    result: _Result,
    repository: Annotated[str | None, typer.Option(help=_REPOSITORY)] = None,
    revision: str | None = None,
    endpoint: _OfS3 = None,
    region: _OfS3 = None,
    folder: Path = Path(),
) -> None:
    """A job: check a repository's or a folder's headers."""
    from flashover.checkpoint.opening import find_locally
    from flashover_operator.jobs import inspection, origins

    _trust_as_other_tools_do()
    with _failure_as(result):
        if repository:
            found = inspection.inspect(
                origins.find(repository, revision, endpoint, region), origins.quant_of(repository)
            )
        else:
            found = inspection.inspect(*find_locally(str(folder)))
    result.write_text(json.dumps(found.dump()))


@app.command()
def download(
    result: _Result,
    repository: Annotated[str, typer.Option(help=_REPOSITORY)],
    revision: Annotated[str, typer.Option()],
    folder: Annotated[Path, typer.Option()],
    endpoint: _OfS3 = None,
    region: _OfS3 = None,
    lender: Annotated[str | None, typer.Option(help="The address of a pod that lends the same files.")] = None,
    link_secret_file: Annotated[Path, typer.Option(help=f"{_LINK_SECRET} It goes with --lender.")] = Path(os.devnull),
    host: _Host = "127.0.0.1",
) -> None:
    """A job: download a commit, or finish downloading it."""
    from flashover_operator.jobs import origins
    from flashover_operator.jobs.borrowing import Borrowed
    from flashover_operator.jobs.download import DiskFull
    from flashover_operator.jobs.fetching import fetch
    from flashover_operator.jobs.lending import Proofs

    _trust_as_other_tools_do()
    origin = partial(origins.find, repository, revision, endpoint, region)
    borrowed = (lambda: Borrowed(lender, PORT, Proofs(link_secret_file), revision, origin)) if lender else None
    try:
        with _failure_as(result):
            size = fetch(origin, borrowed, folder, host, PORT, origins.quant_of(repository))
    except DiskFull as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(errno.ENOSPC) from None
    result.write_text(f"{size:,} bytes")


@app.command()
def lend(
    result: _Result,
    folder: Annotated[Path, typer.Option()],
    link_secret_file: Annotated[Path, typer.Option(help=_LINK_SECRET)],
    host: _Host = "127.0.0.1",
) -> None:
    """A job: serve a downloaded checkpoint to other nodes' downloads, until stopped."""
    from flashover_operator.jobs import lending

    with _failure_as(result):
        lending.serve(folder, lending.Proofs(link_secret_file), host, PORT)


@app.command()
def route(
    routers: Annotated[str, typer.Option(help="The headless Service of both routers, as NAME.NAMESPACE.svc.")],
    replicas: Annotated[str, typer.Option(help="That of the replicas.")],
    name: Annotated[str | None, typer.Option(help="This router's name. Left out, the host's.")] = None,
    nameserver: Annotated[str | None, typer.Option(help="As ADDRESS:PORT. Left out, the system's.")] = None,
    host: _Host = "127.0.0.1",
    port: Annotated[int, typer.Option(help="For requests, here and at the replicas.")] = PORT,
) -> None:
    """A router: run HAProxy in front of a model's replicas."""
    import socket

    from flashover_operator.router.process import Router, cluster_domain

    domain = cluster_domain(Path("/etc/resolv.conf").read_text())
    raise typer.Exit(Router(name or socket.gethostname(), routers, replicas, host, port, domain, nameserver).run())


@app.command()
def generate(chart: Path) -> None:
    """Write the CRD and the values' schema into the chart's folder."""
    note = "# Generated by `make generate`.\n"
    (chart / "files" / "crd.yaml").write_text(note + yaml.safe_dump(schemas.crd(), sort_keys=False, width=120))
    (chart / "values.schema.json").write_text(json.dumps(schemas.values_schema(), indent=2) + "\n")


def _trust_as_other_tools_do() -> None:
    """A private CA is often named for requests or curl, whose variables the Hub's client does not read."""
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        os.environ.setdefault("SSL_CERT_FILE", bundle)
    if bundle := os.environ.get("SSL_CERT_FILE"):  # which botocore does not read
        os.environ.setdefault("AWS_CA_BUNDLE", bundle)


@contextmanager
def _failure_as(result: Path) -> Iterator[None]:
    """Make a job's error its result, on one line, which the operator then reports as it is."""
    try:
        yield
    except FlashoverError as error:
        with suppress(OSError):  # the operator then has the end of the log
            result.write_text(" ".join(str(error).splitlines()))
        raise


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("flashover_operator").setLevel(logging.INFO)
    logging.getLogger("kopf").setLevel(logging.WARNING)
    try:
        app(prog_name="flashover-operator")
    except FlashoverError as error:
        sys.exit(f"error: {error}")
