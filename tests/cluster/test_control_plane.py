"""What only a real API server can show. The engines here are on pretend nodes, where they are ready at once."""

import asyncio
import json
import re
import shutil
import time
from copy import deepcopy
from pathlib import Path

import httpx
import pytest
import yaml

from flashover.checkpoint import opening
from flashover_operator.api.names import (
    API_VERSION,
    GROUP,
    KIND,
    PLURAL,
    POOL,
    POOL_VERSION,
    ROLE,
    condition,
    dig,
    name_of,
)
from flashover_operator.jobs import origins
from flashover_operator.kube import api, credentials
from tests import object_store
from tests.cluster import released
from tests.cluster.access import OPERATOR, PRETEND, Deployment, is_ready, message, nodes_of, path, uids, until
from tests.cluster.soak import Soak
from tools.setup_env import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

DEMO = {"model": {"demo": True}}
RIG = DEMO | {"stages": [{"nodeType": "rtx8000", "gpus": 2}, {"nodeType": "v100-32gb", "gpus": 2}]}
CROWD = DEMO | {"stages": [{"nodeType": "crowd"}]}
HUB = {"huggingFace": "maker/model"}
READS = ("get", "list", "watch")


@pytest.fixture
def namespace(access, request):
    name = access.namespace(re.sub("[^a-z]+", "-", request.node.name)[5:40].strip("-"))
    yield name
    for plural in ("modeldeployments", "pods"):
        access.delete(plural, name, None)


def metric(access, name, *release):
    text = httpx.get(
        f"http://{access.operator(*release)['status']['podIP']}:8080/metrics", trust_env=False, timeout=60
    ).text
    return sum(float(value) for value in re.findall(rf"^{re.escape(name)}\S* (\S+)$", text, re.MULTILINE))


@pytest.mark.parametrize(
    "name, spec, words",
    [
        ("a", {"model": {}}, "exactly one of"),
        ("a", {"model": HUB | {"demo": True}}, "exactly one of"),
        ("a", {"model": {"demo": False}}, "can only be true"),
        ("a", {"model": {"huggingFace": "https://huggingface.co/a/b"}}, "huggingFace"),
        ("a", {"model": {"claimName": "c", "revision": "v1"}}, "only with huggingFace"),
        ("a", {"model": {"s3": {"url": "https://models.s3.example/qwen"}}}, "s3.url"),
        ("a", {"model": {"s3": {"url": "s3://models/qwen"}, "mirror": "https://a.example"}}, "only with huggingFace"),
        ("a", {"model": {"claimName": "c", "path": "a/../../b"}}, "may not contain"),
        ("a", {"model": {"claimName": "c", "path": "/data"}}, "use hostPath"),
        ("a", RIG | {"model": {"claimNames": ["c"]}}, "one claim for each"),
        ("a", DEMO | {"stages": [{"nodeType": "h100", "gpus": 0}]}, "gpus"),
        ("a", DEMO | {"replicas": -1}, "replicas"),
        ("a", DEMO | {"engine": {"maxNumSeqs": 9, "maxNumBatchedTokens": 8}}, "at least maxNumSeqs"),
        ("a", DEMO | {"engine": {"pleHostMemory": "6 gigs"}}, "pleHostMemory"),
        ("a", DEMO | {"engine": {"maxModelLength": 5}}, "unknown field"),
        ("a", DEMO | {"cache": {"claimName": "c", "size": "1Gi"}}, "Set claimName, or"),
        ("a", DEMO | {"env": [{"name": "A", "value": "", "valueFrom": {}}]}, "not both"),
        ("a", DEMO | {"podOverrides": {"spec": {"volumes": {"name": "a"}}}}, "volumes"),
        ("qwen3.8", DEMO, "also a Service's"),
        ("a" * 41, DEMO, "at most 40"),
    ],
)
def test_mistakes_are_refused_when_applied(access, name, spec, words):
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
    reply = access.http.post(
        path("modeldeployments", OPERATOR), json=body, params={"fieldValidation": "Strict", "dryRun": "All"}
    )
    assert reply.status_code in (400, 422) and words in reply.json()["message"]


def test_the_examples_are_accepted_at_the_restricted_level(access, namespace):
    examples = ROOT / "examples" / "kubernetes"
    done = access.run("kubectl", "apply", "-n", namespace, "--dry-run=server", "-f", examples)
    assert len(done.stdout.splitlines()) == len(list(examples.glob("*.yaml")))
    template = yaml.safe_load((examples / "selftest.yaml").read_text())["spec"]["template"]
    reply = access.http.post(
        path("pods", namespace), json=template | {"metadata": {"name": "a"}}, params={"dryRun": "All"}
    )
    assert reply.is_success, reply.text


def test_taken_gpus_show_in_kubectl_get_and_two_resources_never_share_one(access, namespace):
    job = yaml.safe_load((ROOT / "examples/kubernetes/selftest.yaml").read_text())["spec"]["template"]
    job["spec"]["tolerations"] = [{"operator": "Exists"}]
    access.create("pods", namespace, job | {"metadata": {"name": "other"}})
    until(lambda: nodes_of(access.list("pods", namespace)) == ["volta"], "the other pod to take a GPU")
    twins = [Deployment(access, namespace, name, **RIG) for name in ("a", "b")]
    for twin in twins:
        twin.until("WaitingForGPUs")
    table = access.run("kubectl", "get", "modeldeployments", "-n", namespace).stdout
    assert table.count("Waiting for 2 GPUs on a node of type v100-32gb: the most free is 1.") == 2
    access.delete("pods", namespace, "other")
    winner = until(lambda: next((twin for twin in twins if twin.status()["readyReplicas"]), None), "one to start")
    twins.remove(winner)
    assert nodes_of(winner.pods()) == ["turing", "volta"] and not twins[0].until("WaitingForGPUs")["placed"]
    winner.edit(replicas=0)
    twins[0].until("Ready")


def test_the_address_leads_to_the_routers_while_they_are_ready(backend, access, namespace):
    """No StatefulSet controller runs here, so the test makes the pods, which the stand-in only reports ready."""

    def behind():
        return access.get("services", namespace, "a")["spec"]["selector"][ROLE]

    model = Deployment(access, namespace, "a", **CROWD, replicas=2)
    model.until("Ready")
    engines, (routers,) = model.pods(), until(lambda: model.children("statefulsets"), "the routers")
    owner = {key: routers["metadata"][key] for key in ("name", "uid")} | {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
    }
    for number in 0, 1:
        pod = deepcopy(routers["spec"]["template"])
        pod["metadata"] |= {"name": f"a-router-{number}", "ownerReferences": [owner]}
        pod["spec"]["nodeSelector"] = {PRETEND: ""}
        access.create("pods", namespace, pod)
    until(lambda: behind() == "router", "the Service to select the routers")
    access.patch("statefulsets", namespace, "a-router", {"spec": {"replicas": 5}})
    until(lambda: model.children("statefulsets")[0]["spec"]["replicas"] == 2, "the repair")
    calls = len(backend.operator_calls())
    model.edit(progressDeadlineSeconds=901)
    assert "2 of 2" in model.until("Ready")["routing"]
    written = [uri for verb, uri, _ in backend.operator_calls()[calls:] if verb not in READS]
    assert len([uri for uri in written if "statefulsets" in uri]) <= 1  # the repair's second call may come late
    access.delete("statefulsets", namespace, "a-router")
    until(lambda: behind() == "engine", "the Service to select the engines")
    model.edit(replicas=1)
    until(lambda: not model.children("statefulsets") and len(model.children("services")) == 1, "the routers to go")
    assert until(lambda: (left := uids(model.pods())) != uids(engines) and left, "one replica to go") < uids(engines)


def test_weights_come_from_s3(backend, access, namespace, tmp_path):
    with object_store.serving(tmp_path, backend.host) as store:
        source = {"url": object_store.upload(store, opening.DEMO, "a $(team)"), "endpoint": store.url}
        access.create("secrets", namespace, {"metadata": {"name": "keys"}, "stringData": object_store.KEYS})
        env = [{"name": name, "value": value} for name, value in object_store.ALONE.items()]
        spec = CROWD | {"model": {"s3": source | {"credentialsSecret": "keys"}}, "env": env}
        model = Deployment(access, namespace, "a", **spec)
        assert model.until("Ready")["commit"] == origins.find(source["url"], None, store.url).revision
    (claim,) = model.children("persistentvolumeclaims", "weights")
    folder = Path(access.get("persistentvolumes", None, claim["spec"]["volumeName"])["spec"]["local"]["path"])
    assert (folder / "model.safetensors").read_bytes() == (opening.DEMO / "model.safetensors").read_bytes()


def test_deleted_and_edited_children_are_repaired(access, namespace):
    model = Deployment(access, namespace, "a", **RIG, service={"annotations": {"example.com/a": "b"}})
    model.until("Ready")
    pods = model.pods()
    for plural in ("services", "networkpolicies", "controllerrevisions"):
        before = model.children(plural)
        for child in before:
            access.delete(plural, namespace, name_of(child))
        until(
            lambda plural=plural, before=before: len(uids(model.children(plural)) - uids(before)) == len(before), plural
        )
    edits = {
        "services": {
            "selector": {"app": "other"},
            "ports": [{"name": "http", "port": 9}, {"name": "more", "port": 10}],
        },
        "networkpolicies": {"ingress": [{}]},
    }
    for plural, edit in edits.items():
        child = model.children(plural)[0]
        access.patch(plural, namespace, name_of(child), {"spec": edit, "metadata": {"labels": None}})
        until(
            lambda plural=plural, child=child: child["spec"] in [each["spec"] for each in model.children(plural)],
            plural,
        )
    access.patch("pods", namespace, name_of(pods[0]), {"metadata": {"labels": None}})
    until(lambda: len(model.pods()) == 2, "the pod's labels")
    assert uids(model.pods()) == uids(pods)
    model.edit(service={"annotations": None, "port": 80})
    until(lambda: "example.com/a" not in model.children("services", "api")[0]["metadata"]["annotations"], "the Service")

    (secret,) = model.children("secrets")
    access.delete("pods", namespace, name_of(pods[1]))
    assert model.until("Ready", lambda status: status["placed"][0]["restarts"])["lastFailure"]["reason"] == "Deleted"
    assert metric(access, 'flashover_operator_replica_failures_total{reason="Deleted"}') > 0
    assert uids(model.pods()).isdisjoint(uids(pods)) and model.children("secrets") == [secret]
    access.delete("secrets", namespace, name_of(secret))
    access.delete("persistentvolumeclaims", namespace, name_of(model.children("persistentvolumeclaims")[0]))
    access.delete("pods", namespace, name_of(model.pods()[0]), gracePeriodSeconds=0)
    model.until("Ready", lambda status: status["placed"][0]["restarts"] == 2)
    assert (len(model.children("secrets")), len(model.children("persistentvolumeclaims"))) == (1, 2)


def test_with_no_spare_gpu_a_mistake_stops_nothing_and_a_correction_rolls_out(access, namespace):
    model = Deployment(access, namespace, "a", **RIG)
    model.until("Ready")
    before = uids(model.pods())
    for overrides, reason, words in (
        ({"containers": [{"name": "engine", "image": "missing"}]}, "ImagePullFailed", "missing: not found"),
        ({"containers": None, "serviceAccountName": "nobody"}, "AdmissionRefused", '"nobody" not found'),
    ):
        model.edit(podOverrides={"spec": overrides})
        assert words in message(model.until(reason))
    model.edit(podOverrides=None, apiKeySecret={"name": "keys", "key": "api"}, engine={"servedModelName": "\U0001f525"})
    assert '"keys" not found' in message(model.until("CannotStart")) and uids(model.pods()) == before
    access.create("secrets", namespace, {"metadata": {"name": "keys"}, "stringData": {"api": "a"}})
    assert "lastFailure" not in model.until("Ready") and uids(model.pods()).isdisjoint(before)
    reasons = {(event["type"], event["reason"]) for event in access.list("events", namespace)}
    assert {("Normal", "Ready"), ("Warning", "ImagePullFailed"), ("Warning", "CannotStart")} <= reasons


@pytest.mark.parametrize(
    "spec, reason, words",
    [
        ({"cache": {"storageClassName": "fast"}}, "StorageClassNotFound", "use one of local"),
        ({"cache": {"hostPath": "/data"}}, "AdmissionRefused", "violates PodSecurity"),
        ({"podOverrides": {"spec": {"priorityClass": "high"}}}, "AdmissionRefused", "priorityClass"),
        ({"service": {"annotations": {"not a key": ""}}}, "ChildRefused", "not a key"),
    ],
    ids=["class", "path", "field", "key"],
)
def test_refusals(access, namespace, spec, reason, words):
    model = Deployment(access, namespace, "a", **CROWD | spec)
    assert words in message(model.until(reason))
    access.run("kubectl", "delete", "-n", namespace, "modeldeployment/a", "--timeout=120s")


def test_another_service_of_the_same_name_is_left_alone(access, namespace):
    theirs = access.create("services", namespace, {"metadata": {"name": "a"}, "spec": {"ports": [{"port": 1}]}})
    model = Deployment(access, namespace, "a", **CROWD)
    assert "something else has its name" in message(model.until("ChildRefused"))
    assert access.get("services", namespace, "a") == theirs
    access.delete("services", namespace, "a")
    model.until("Ready")


def test_a_claim_of_the_users_is_inspected_by_a_real_job(access, namespace):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    access.create("persistentvolumeclaims", namespace, {"metadata": {"name": "mine"}, "spec": claim})
    model = Deployment(access, namespace, "a", **CROWD | {"model": {"claimName": "mine"}})
    assert "has no config.json" in message(model.until("InspectionFailed"))
    volume = access.get(
        "persistentvolumes", None, access.get("persistentvolumeclaims", namespace, "mine")["spec"]["volumeName"]
    )
    shutil.copytree(opening.DEMO, volume["spec"]["local"]["path"], dirs_exist_ok=True)
    model.until("Ready")


def test_a_cache_outlasts_its_resource(access, namespace):
    model = Deployment(access, namespace, "a", **CROWD)
    model.until("Ready")
    cache = uids(model.children("persistentvolumeclaims"))
    access.delete(*model.address)
    model = Deployment(access, namespace, "a", **CROWD)
    model.until("Ready")
    until(lambda: len(model.children("pods")) == 1 and model.children("services"), "the old children to go")
    assert uids(model.children("persistentvolumeclaims")) == cache


def test_the_budget_keeps_one_of_two_replicas_and_lets_a_single_one_go(access, namespace):
    model = Deployment(access, namespace, "a", **DEMO, stages=[{"nodeType": "crowd"}] * 2, replicas=2)
    model.until("Ready")
    until(lambda: dig(model.children("poddisruptionbudgets")[0], "status", "disruptionsAllowed") == 1, "the budget")
    first, _, second, _ = model.pods()
    access.cordon("crowd")
    try:
        assert access.evict(first) == 201
        model.until("WaitingForNodes")
        until(lambda: model.children("poddisruptionbudgets")[0]["status"]["currentHealthy"] == 2, "the budget")
        assert access.evict(second) == 429
        model.edit(replicas=1)
        until(lambda: access.evict(second) == 201, "the single replica to be let go")
    finally:
        access.cordon("crowd", False)


def test_a_missing_secret_stops_nothing_where_the_quota_has_no_room_for_a_check(access, namespace):
    model = Deployment(access, namespace, "a", **DEMO, stages=[{"nodeType": "v100-32gb"}])
    model.until("Ready")
    before = uids(model.pods())
    access.create("resourcequotas", namespace, {"metadata": {"name": "team"}, "spec": {"hard": {"pods": "1"}}})
    until(lambda: dig(access.get("resourcequotas", namespace, "team"), "status", "used"), "the quota to count")
    model.edit(apiKeySecret={"name": "keys", "key": "api"})
    assert "no secret keys" in message(model.until("CannotStart")) and uids(model.pods()) == before
    access.create("secrets", namespace, {"metadata": {"name": "keys"}, "stringData": {"api": "a"}})
    assert "apiKeySecret" in message(model.until("Unchecked")) and uids(model.pods()) == before
    access.patch("resourcequotas", namespace, "team", {"spec": {"hard": {"pods": "2"}}})
    model.until("Ready")
    until(lambda: uids(model.pods()).isdisjoint(before), "the old pod to go")  # the status is written first


def test_a_replica_that_wants_its_node_to_itself_is_checked_and_replaced(access, namespace):
    terms = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}]
    alone = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}
    model = Deployment(access, namespace, "a", **CROWD, podOverrides={"spec": alone}, rollout={"strategy": "Replace"})
    model.until("Ready")
    model.edit(engine={"maxNumSeqs": 4})
    assert "lastFailure" not in model.until("Ready")


def test_a_pool_is_made_once_the_extension_is_there_and_goes_with_its_field(access, namespace):
    """The definition here only stands in for the extension's, and takes any spec."""
    model = Deployment(access, namespace, "a", **CROWD, service={"inferencePool": {}})
    status = model.until("ChildRefused", lambda status: status["readyReplicas"])
    assert "lacks the Gateway API's inference extension" in message(status)
    group, _, version = POOL_VERSION.partition("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": POOL, "plural": "inferencepools"}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    metadata = {"name": f"inferencepools.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    access.create("customresourcedefinitions", None, {"metadata": metadata, "spec": spec})
    model.until("Ready")
    model.edit(service={"inferencePool": {"endpointPicker": "mine"}})
    until(lambda: model.children("inferencepools")[0]["spec"]["endpointPickerRef"]["name"] == "mine", "the edit")
    model.edit(service=None)
    until(lambda: not model.children("inferencepools"), "the pool to go")


def test_quotas_a_limit_range_and_a_policy_of_the_namespace_are_obeyed(access, namespace):
    hard = {"requests.nvidia.com/gpu": "1", "limits.cpu": "8", "limits.memory": "64Gi"}
    access.create("resourcequotas", namespace, {"metadata": {"name": "team"}, "spec": {"hard": hard}})
    usual = {"type": "Container", "default": {"cpu": "200m"}, "min": {"memory": "32Mi"}}
    access.create("limitranges", namespace, {"metadata": {"name": "usual"}, "spec": {"limits": [usual]}})
    until(lambda: dig(access.get("resourcequotas", namespace, "team"), "status", "used"), "the quota to count")
    model = Deployment(access, namespace, "a", **DEMO, stages=[{"nodeType": "v100-32gb"}])  # with a card to spare
    model.until("Ready")
    model.edit(engine={"maxNumSeqs": 4})
    assert "lastFailure" not in model.until("Ready")

    def senders():
        return [rule.get("from") for policy in model.children("networkpolicies") for rule in policy["spec"]["ingress"]]

    assert None in senders()
    access.create("networkpolicies", namespace, {"metadata": {"name": "deny"}, "spec": {"podSelector": {}}})
    until(lambda: None not in senders(), "the port to close")
    assert senders()[-1][0]["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": OPERATOR}}


def test_what_the_first_release_stored_runs_on_without_a_restart(backend, access, namespace):
    def taint(taints):
        for node in "turing", "volta":
            access.patch("nodes", None, node, {"spec": {"taints": taints}})

    until(lambda: not {"turing", "volta"} & set(nodes_of(access.list("pods"))), "the cards to be free")
    taint([])
    try:
        model = released.restore(access, namespace)
        kinds = "pods", "persistentvolumeclaims", "controllerrevisions"
        before, placed = [uids(model.children(kind)) for kind in kinds], model.status()["placed"]
        released.hand_over(access, model)
        model.edit(service={"port": 80})
        assert model.until("Ready")["placed"] == placed and [uids(model.children(kind)) for kind in kinds] == before
        backend.kill(model.pods()[1])
        status = model.until("Ready", lambda status: status["placed"][0]["restarts"])
        assert status["revision"] == placed[0]["revision"]
        assert [uids(model.children(kind)) for kind in kinds[1:]] == before[1:]
    finally:
        taint([{"key": PRETEND, "effect": "NoSchedule"}])


@pytest.mark.timeout(0)
def test_no_replica_is_stopped_without_cause_in_a_soak(backend, namespace, request):
    soak, rounds = (
        Soak(backend, namespace, request.config.getoption("soak_seed", 0)),
        request.config.getoption("soak_rounds", None),
    )
    soak.run(rounds or 2, harsh=bool(rounds))
    print(*soak.story, f"{soak.stops} replicas were stopped, each with cause", sep="\n")
    assert soak.stops


def test_a_namespaces_own_roles_cover_models(access, namespace):
    def may(role, verb, part=""):
        asked = {"namespace": namespace, "verb": verb, "group": GROUP, "resource": PLURAL, "subresource": part}
        review = {"spec": {"user": role, "resourceAttributes": asked}}
        return access.create("subjectaccessreviews", None, review)["status"]["allowed"]

    for role in "admin", "view":
        binding = {"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [{"kind": "User", "name": role}]}
        access.create("rolebindings", namespace, binding | {"metadata": {"name": role}})
    until(lambda: may("admin", "list") and may("view", "list"), "the bindings")
    assert may("admin", "create") and may("admin", "patch", "scale")
    assert not may("view", "create") and not may("admin", "patch", "status")


def test_every_listing_is_paged_and_a_kubeconfig_logs_in(backend, access, monkeypatch):
    async def pages():
        async with credentials.logged_in(None) as client:
            return [page["items"] async for page in api.Api(client).pages("Node", None)]

    monkeypatch.setattr(api, "PAGE", 2)
    monkeypatch.setattr("kubernetes.aio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(access.kubeconfig))
    monkeypatch.setenv("no_proxy", backend.host)
    found = asyncio.run(pages())
    assert max(map(len, found)) == 2 and uids(node for page in found for node in page) == uids(access.list("nodes"))
    assert {"limit=" in address for verb, address, _ in backend.operator_calls() if verb == "list"} == {True}


def test_the_operator_can_do_no_more_than_its_work(backend, access):
    def may(verb, plural):
        account = f"--as=system:serviceaccount:{OPERATOR}:flashover-operator"
        return access.run("kubectl", "auth", "can-i", verb, plural, "-A", account, check=False).stdout.strip() == "yes"

    assert may("create", "pods")
    assert not any(
        may(*each) for each in (("get", "secrets"), ("list", "secrets"), ("patch", "nodes"), ("patch", "fmd"))
    )
    assert not [call for call in backend.operator_calls() if call[0] in READS and call[2] == 403]


def test_of_two_releases_one_leads_and_a_release_for_one_namespace_has_it_to_itself(access, namespace):
    other = "crd.enabled=false", "networkPolicy.enabled=false"
    model, outside = Deployment(access, namespace, "a", **CROWD), Deployment(access, OPERATOR, "a", **CROWD)
    access.install(*other, release="own", namespace=namespace)
    model.until("Ready")
    outside.until("Ready")
    policies = uids(access.list("networkpolicies"))
    leading = [metric(access, "flashover_operator_leading", *each) for each in ((), (namespace, "own"))]
    assert leading == [1, 0] and metric(access, "flashover_operator_api_writes_total", namespace, "own") == 0

    access.install(*other, "scope=namespace", "dashboard.enabled=true", release="own", namespace=namespace)
    until(lambda: not model.children("networkpolicies"), "the namespace's own release to take over")
    model.edit(replicas=2)
    model.until("Ready")
    assert not model.children("networkpolicies") and uids(outside.children("networkpolicies")) < policies
    assert outside.children("networkpolicies")
    account = f"--as=system:serviceaccount:{namespace}:own-operator"
    assert access.run("kubectl", "get", "pods", "-n", OPERATOR, account, check=False).returncode
    assert json.loads(access.get("configmaps", namespace, "own-operator-dashboard")["data"]["flashover.json"])["panels"]
    access.run("helm", "uninstall", "own", "-n", namespace)
    access.delete(*outside.address)
    until(lambda: len(access.list("pods", OPERATOR)) == 1, "the model beside the operator to go")


def test_two_hundred_resources_converge_and_then_nothing_is_written(backend, access):
    """Last, because it leaves its resources behind."""
    namespace = access.namespace("many")

    def converged():
        return metric(access, 'flashover_operator_replicas_ready{model="m') == 200

    calls, used, began = len(backend.operator_calls()), metric(access, "process_cpu_seconds_total"), time.monotonic()
    for number in range(200):
        Deployment(access, namespace, f"m{number}", **CROWD)
    until(converged, "all to be ready", seconds=600, pause=1)
    seconds, used = time.monotonic() - began, metric(access, "process_cpu_seconds_total") - used
    calls = len(backend.operator_calls()) - calls
    print(f"200 resources: {seconds:.1f} s, of which the operator used {used:.1f} s of CPU in {calls} calls")
    # The wall clock also counts the control plane and any other work, so only the operator's share is judged.
    assert used < 60 and calls < 200 * 20
    assert all(condition(each, "Ready")["status"] == "True" for each in access.list("modeldeployments", namespace))

    pods, operator = access.list("pods", namespace), access.operator()
    assert len(pods) == 200 and all(map(is_ready, pods))
    access.delete("pods", OPERATOR, name_of(operator))
    until(lambda: not access.get("pods", OPERATOR, name_of(operator)), "the operator to end")
    calls = len(backend.operator_calls())
    until(lambda: metric(access, "flashover_operator_reconcile_seconds_count") >= 200, "every resource to get a pass")
    passes = metric(access, "flashover_operator_reconcile_seconds_count")
    access.patch("nodes", None, "crowd", {"metadata": {"labels": {"example.com/news": "yes"}}})
    until(lambda: metric(access, "flashover_operator_reconcile_seconds_count") >= passes + 200, "another pass each")
    assert [call for call in backend.operator_calls()[calls:] if call[0] not in READS and namespace in call[1]] == []
    assert metric(access, "flashover_operator_reconcile_errors_total") == 0
