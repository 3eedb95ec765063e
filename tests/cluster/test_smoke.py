"""One model's life, in order, with real engines. It runs on both back ends."""

import json
import shutil
import threading

import httpx
import pytest

from flashover_operator.api.names import COMPLETE, dig, name_of
from tests import mock_hub
from tests.cluster.access import CHART, KIND_LABEL, OPERATOR, Deployment, message, nodes_of, uids, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KEY, NAME = "a-key", "$(HOME) `id`; 'served'"
HEADERS = {"Authorization": f"Bearer {KEY}"}
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(scope="module")
def hub(backend, tmp_path_factory):
    with mock_hub.serving(mock_hub.sharded_demo(tmp_path_factory.mktemp("hub") / "model"), backend.host) as server:
        server.token, server.open, server.starts = "a-token", threading.Event(), []

        def mishap(name, first, data):
            """One shard is held back, and then cut off in the middle."""
            if name == SHARD and len(data) > 100_000:
                server.starts.append(first)
                server.open.wait(600)
                return data[: len(data) // 2] if first == 0 else None
            return None

        server.mishap = mishap
        yield server
        server.open.set()


@pytest.fixture(scope="module")
def workers(access):
    return [name_of(node) for kind in ("alpha", "beta") for node in access.list("nodes", labels={KIND_LABEL: kind})]


@pytest.fixture(scope="module")
def model(access, hub):
    namespace = access.namespace("story")
    access.create("secrets", namespace, {"metadata": {"name": "keys"}, "stringData": {"hub": hub.token, "api": KEY}})
    return Deployment(
        access,
        namespace,
        "flashover",  # its Service would give every pod a FLASHOVER_PORT
        model={
            "huggingFace": mock_hub.NAME,
            "revision": "v1",
            "mirror": hub.url,
            "tokenSecret": {"name": "keys", "key": "hub"},
        },
        stages=[{"nodeType": "alpha"}, {"nodeType": "beta"}],
        engine={"maxModelLen": 4096, "maxNumSeqs": 2, "servedModelName": NAME},
        apiKeySecret={"name": "keys", "key": "api"},
        env=[{"name": "OMP_NUM_THREADS", "value": "1"}],
        service={"type": "NodePort"},
    )


@pytest.fixture(autouse=True)
def in_order(request, backend, failed=[]):  # noqa: B006
    if failed:
        pytest.skip(f"{failed[0]} failed")
    before = request.session.testsfailed
    yield
    if request.session.testsfailed > before:
        failed.append(request.node.name)


@pytest.fixture
def url(backend, model):
    def answering():
        try:
            found = backend.url(model.namespace, model.name)
            return found and httpx.get(f"{found}/health", trust_env=False, timeout=30).is_success and found
        except httpx.TransportError:  # a proxy's rules lag behind
            return None

    return lambda: until(answering, "the Service to have a ready replica")


def assert_answers(url):
    request = {"model": NAME, "messages": [{"role": "user", "content": "What is 47 + 38?"}], "temperature": 0}
    reply = httpx.post(f"{url}/v1/chat/completions", json=request, headers=HEADERS, timeout=300, trust_env=False)
    assert reply.json()["choices"][0]["message"]["content"] == "The sum is 85."


def mounted(access, pods, volume):
    names = [
        dig(each, "persistentVolumeClaim", "claimName")
        for pod in pods
        for each in pod["spec"]["volumes"]
        if each["name"] == volume
    ]
    return [access.get("persistentvolumeclaims", pods[0]["metadata"]["namespace"], name) for name in names]


def test_the_download_shows_progress_and_claims_no_card(model, hub):
    status = model.until("Downloading", lambda status: " 0%" not in message(status) and hub.starts)
    assert status["commit"] == mock_hub.COMMIT and status["plan"]["summary"] == "1xalpha,1xbeta"
    assert model.pods() == []
    hub.open.set()


def test_the_stages_land_on_their_types_and_answer(access, model, hub, workers, url):
    status = model.until("Ready", lambda status: "warm" in status["placed"][0])
    assert nodes_of(model.pods()) == workers[:2]
    assert status["address"] == "http://flashover.story.svc:8000/v1" and not status["placed"][0]["warm"]
    assert [stage["layers"] for stage in status["plan"]["stages"]] == [["0-0"], ["1-1"]]
    assert [first > 0 for first in hub.starts] == [False, True]  # one node went on from the middle, and one copied
    for node, claim in zip(workers[:2], mounted(access, model.pods(), "model"), strict=True):
        assert node in json.dumps(
            access.get("persistentvolumes", None, claim["spec"]["volumeName"])["spec"]["nodeAffinity"]
        )
    assert_answers(url())
    assert httpx.get(f"{url()}/v1/models", trust_env=False, timeout=60).status_code == 401
    until(lambda: len(model.children("pods")) == 2, "the jobs' pods to go")


def test_a_killed_stage_restarts_its_replica_on_the_same_volumes(backend, access, model, hub, workers, url):
    before, hub.failing = model.pods(), True
    hub.paths.clear()
    backend.kill(before[1])
    status = model.until("Ready", lambda status: status["placed"][0]["restarts"] and "warm" in status["placed"][0])
    assert {key: status["lastFailure"][key] for key in ("stage", "node", "reason")} == {
        "stage": 1,
        "node": workers[1],
        "reason": "Crashed",
    }
    assert (
        access.get("pods", model.namespace, name_of(before[1])) and name_of(before[1]) in status["lastFailure"]["pods"]
    )
    assert status["lastFailure"]["log"] and status["placed"][0]["warm"]
    assert uids(before).isdisjoint(uids(model.pods()))
    assert uids(mounted(access, before, "cache")) == uids(mounted(access, model.pods(), "cache"))
    assert_answers(url())
    assert hub.paths == []
    hub.failing = False


def test_a_cordon_sends_the_files_ahead_from_a_node_that_has_them(access, model, hub, workers):
    def complete():
        claims = model.children("persistentvolumeclaims", "weights")
        return sum(COMPLETE in claim["metadata"]["annotations"] for claim in claims)

    before, hub.failing = model.pods(), True
    access.cordon(workers[1])
    until(lambda: complete() == 3 and not model.children("pods", "lend"), "the copy")
    assert hub.paths == [] and uids(model.pods()) == uids(before)
    hub.failing = False


def test_a_drain_lets_the_stream_end_and_moves_the_replica(access, model, workers, url):
    before, tokens = model.pods(), 800
    request = {"model": NAME, "prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    request["stream_options"] = {"include_usage": True}
    with httpx.stream(
        "POST", f"{url()}/v1/completions", json=request, headers=HEADERS, timeout=300, trust_env=False
    ) as reply:
        lines = filter(None, reply.iter_lines())
        next(lines)
        assert access.evict(before[1]) == 201
        *_, usage, done = lines
    assert done == "data: [DONE]" and json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == tokens
    status = model.until("Ready", lambda status: status["placed"][0]["seats"][1]["node"] == workers[2])
    assert (status["lastFailure"]["stage"], status["lastFailure"]["reason"]) == (1, "Evicted")
    assert len(uids(mounted(access, before + model.pods(), "model"))) == 3
    assert_answers(url())


def test_a_lost_node_is_named_and_then_left_behind(backend, access, model, workers, url):
    stranded = model.pods()[1]
    backend.lose(workers[2])
    status = model.until("WaitingForNodes", lambda status: f"{workers[2]} is not ready" in message(status))
    assert f"{workers[1]} is cordoned" in message(status) and status["lastFailure"]["reason"] == "NodeLost"
    until(lambda: not model.pods(), "the other stage to give up its card")
    access.cordon(workers[1], False)
    model.until("Ready")
    assert nodes_of(model.pods()) == workers[:2]
    assert access.get("pods", model.namespace, name_of(stranded))
    assert_answers(url())
    backend.restore(workers[2])
    until(lambda: not access.get("pods", model.namespace, name_of(stranded)), "the stranded pod to go")


def test_a_rollout_needs_no_spare_card_and_no_network(model, hub, url):
    before, hub.failing = model.status(), True
    hub.paths.clear()
    model.edit(engine={"maxModelLen": 2048, "hfOverrides": {"max_position_embeddings": 4096}})
    assert model.until("Ready")["revision"] != before["revision"]
    models = httpx.get(f"{url()}/v1/models", headers=HEADERS, trust_env=False, timeout=60).json()
    assert models["data"][0]["max_model_len"] == 2048
    assert_answers(url())
    until(lambda: len(model.children("controllerrevisions", "revision")) == 1, "the old revision to go")
    assert hub.paths == []


def test_an_upgrade_changes_the_crd_and_restarts_no_model(access, model, url, tmp_path):
    before, operator, chart = model.pods(), access.operator(), shutil.copytree(CHART, tmp_path / "chart")
    crd = chart / "files" / "crd.yaml"
    crd.write_text(crd.read_text().replace("- name: Stages", "- name: Layout"))
    assert name_of(access.install("image.engine=renamed", chart=chart)) != name_of(operator)
    until(lambda: "LAYOUT" in access.run("kubectl", "get", "fmd", "-A").stdout, "the new column")
    model.edit(service={"annotations": {"example.com/seen": "yes"}})
    model.until("Ready")
    until(lambda: "example.com/seen" in model.children("services", "api")[0]["metadata"]["annotations"], "the Service")
    assert uids(model.pods()) == uids(before)
    assert_answers(url())


def test_scaling(access, model):
    before = model.pods()
    access.run("kubectl", "scale", "-n", model.namespace, "modeldeployment/flashover", "--replicas=2")
    assert "1 GPU on a node of type alpha" in message(model.until("WaitingForGPUs"))
    assert uids(model.pods()) == uids(before)
    access.run("kubectl", "scale", "-n", model.namespace, "modeldeployment/flashover", "--replicas=0")
    model.until("ScaledToZero")
    until(lambda: not model.children("pods"), "the pods to go")
    model.edit(replicas=1)
    model.until("Ready")
    assert dig(model.pods()[0]["spec"]["containers"][0], "image") == before[0]["spec"]["containers"][0]["image"]


def test_an_uninstall_keeps_the_model_and_deletion_needs_no_operator(access, model, url):
    access.run("helm", "uninstall", "flashover", "-n", OPERATOR)
    until(lambda: not access.list("pods", OPERATOR), "the operator to go")
    assert_answers(url())
    caches = uids(model.children("persistentvolumeclaims", "cache"))
    access.run("kubectl", "delete", "-n", model.namespace, "modeldeployment/flashover", "--timeout=60s")
    for plural in ("pods", "services", "secrets", "networkpolicies", "controllerrevisions"):
        until(lambda plural=plural: not model.children(plural), f"the {plural} to go")
    until(lambda: uids(model.children("persistentvolumeclaims")) == caches, "only the caches to stay")
    assert len(caches) == 3
    Deployment(access, model.namespace, "unseen", model={"demo": True})
    access.run("kubectl", "delete", "namespace", model.namespace, "--timeout=300s")
