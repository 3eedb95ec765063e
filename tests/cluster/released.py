"""Puts the sample that the first release stored into a cluster, as if that release had been running there."""

import json
from pathlib import Path

from flashover_operator.api.names import API_VERSION, KIND, ROLE, label, name_of
from flashover_operator.api.spec import Source
from flashover_operator.kube.api import KINDS
from flashover_operator.kube.lease import NAMESPACE_LEASE
from flashover_operator.render import children
from tests.cluster.access import Deployment, is_ready, path, until
from tests.cluster.kubelet import lease

SAMPLE = Path(__file__).parents[1] / "promises" / "samples" / "cluster-1.json"


def restore(access, namespace):
    """Return the deployment once its pods run. A lease keeps the operator away until `hand_over`."""
    access.create("leases", namespace, {"metadata": {"name": NAMESPACE_LEASE}, "spec": lease("the first release")})
    text = SAMPLE.read_text().replace('"namespace": "ai"', f'"namespace": "{namespace}"')
    stored = json.loads(text)["resource"]
    model = Deployment(access, namespace, name_of(stored), **stored["spec"])
    resource, identity = access.get(*model.address), Source.model_validate(stored["spec"]["model"]).identity
    assert "status" not in resource
    # The API server gives a new uid, and two names are made from it.
    text = text.replace('"uid": "1"', f'"uid": "{resource["metadata"]["uid"]}"')
    for name in children.link_name, lambda of: children.inspection_name(of, identity):
        assert name(stored) in text
        text = text.replace(name(stored), name(resource))
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": resource["metadata"], "status": stored["status"]}
    access.http.put(f"{path(*model.address)}/status", json=body).raise_for_status()
    access.create("secrets", namespace, children.link_secret(resource, "s" * 32))
    for child in json.loads(text)["children"]:
        del child["metadata"]["creationTimestamp"]
        child.pop("status", None)
        if label(child, ROLE) == "engine":  # so that the scheduler binds its claims
            del child["spec"]["nodeName"]
        access.create(KINDS[child["kind"]].name, namespace, child)
    until(lambda: all(map(is_ready, model.pods())), "the stored pods to run")
    return model


def hand_over(access, model):
    """The operator may hear of the lease before it hears of the pods. Once it has seen a later pod, it knows these."""
    later = Deployment(access, access.namespace("later"), "a", model={"demo": True}, stages=[{"nodeType": "crowd"}])
    later.until("Ready")
    access.delete(*later.address)
    access.delete("leases", model.namespace, NAMESPACE_LEASE)
