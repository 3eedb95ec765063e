"""Sources, claims, jobs and the compile cache."""

import errno

import pytest

from flashover_operator.api.names import ROLE, dig, label, name_of
from flashover_operator.api.values import Values
from tests.operator.world import HUB, LOADING, World, ended, flags, node, note, rig, volume, waiting

pytestmark = pytest.mark.slow

CLAIM = "PersistentVolumeClaim"


def claim_of(pod, name):
    return volume(pod, name)["persistentVolumeClaim"]["claimName"]


def test_no_gpu_is_claimed_until_every_node_has_the_files():
    world = World(
        model=HUB | {"revision": "v2", "mirror": "https://mirror.example/", "tokenSecret": {"name": "hf", "key": "t"}}
    )
    world.fates["download"] = LOADING
    assert world.step().reason == "Inspecting" and flags(world.all("Pod")[0])["--revision"] == "v2"
    (first,) = world.settle().all("Pod", "download")
    assert world.decision.curious == [first] and flags(first)["--revision"] == world.status["commit"] == "c" * 40
    variables = {each["name"]: each.get("value") or each["valueFrom"] for each in first["spec"]["containers"][0]["env"]}
    assert (variables["HF_ENDPOINT"], variables["HF_TOKEN"]) == (
        "https://mirror.example",
        {"secretKeyRef": {"name": "hf", "key": "t"}},
    )
    assert [each["spec"]["resources"]["requests"]["storage"] for each in world.all(CLAIM, "weights")] == ["137Gi"] * 2
    world.health = {name_of(first): {"done": 42, "total": 100}}
    assert world.step().message == "Downloading 123.9 GiB: 42% on turing, volta will copy from turing."
    first["status"] = ended(0)
    assert not world.settle().pods
    (second,) = world.all("Pod", "download")
    assert world.message == "Downloading 123.9 GiB: 0% on volta from turing."
    second["status"] = ended(0)
    assert world.step().where == ["turing", "volta"]
    assert "HF_TOKEN" not in str(world.pods) and world.settle().all("Pod") == world.pods


def test_a_full_disk_names_the_node_and_the_work_goes_on():
    world, said = World(), "The disk is full: 5,000 more bytes (4.9 KiB) are needed"
    full = waiting("CrashLoopBackOff", lastState=ended(errno.ENOSPC, said)["containerStatuses"][0]["state"])
    world.fates["download"] = lambda pod: full if pod["spec"]["nodeName"] == "volta" else ended(0)
    assert world.settle().reason == "DiskFull" and "on volta" in world.message and "5,000 more bytes" in world.message
    assert world.finish_downloads().reason == "Ready"


def test_a_failed_inspection_is_reported_and_a_corrected_token_tries_again():
    world = World()
    good, world.fates["inspect"] = world.fates["inspect"], ended(1, "maker/model is gated.")
    assert world.settle().reason == "InspectionFailed" and world.message.endswith("maker/model is gated.")
    world.fates["inspect"] = good
    assert world.edit(model=HUB | {"tokenSecret": {"name": "hf", "key": "t"}}).settle().reason == "Ready"


def test_an_evicted_job_is_made_again():
    world = World()
    world.fates["download"] = {"phase": "Failed", "reason": "Evicted", "message": "low on ephemeral-storage"}
    assert world.settle().reason == "Evicted"
    world.fates["download"] = ended(0)
    assert world.settle(seconds=5).reason == "Ready"


def test_restarts_and_rollouts_run_no_job():
    world = World().settle()
    claims, world.made = [claim_of(pod, name) for pod in world.pods for name in ("model", "cache")], []
    world.pods[0]["status"] = ended(1)
    world.settle(seconds=1).edit(
        model=HUB | {"mirror": "https://other.example"}, engine={"hfOverrides": {"num_hidden_layers": 8}}
    )
    assert world.settle().reason == "Ready" and len(set(claims)) == 4
    assert {each["spec"]["containers"][0]["name"] for each in world.made if each["kind"] == "Pod"} == {"engine"}
    assert [claim_of(pod, name) for pod in world.pods for name in ("model", "cache")] == claims


def test_another_checkpoint_is_downloaded_while_the_old_one_serves_and_then_replaces_it():
    world = World().settle()
    old, pods, world.fates["download"] = world.all(CLAIM, "weights"), world.pods, LOADING
    assert world.edit(model={"huggingFace": "maker/other"}).settle().reason == "Downloading" and world.pods == pods
    assert world.finish_downloads().reason == "Ready"
    assert len(world.all(CLAIM, "weights")) == 2 and not any(claim in world.all(CLAIM) for claim in old)
    assert len(world.all("ControllerRevision")) == 2


@pytest.mark.parametrize(
    "spec, owned",
    [({}, {"weights"}), ({"cache": {"retain": False}, "model": HUB | {"storage": {"retain": True}}}, {"cache"})],
)
def test_which_claims_go_with_the_resource(spec, owned):
    world = World(**spec).settle()
    assert {role for role in ("weights", "cache") if world.all(CLAIM, role)[0]["metadata"]["ownerReferences"]} == owned
    assert {tuple(each["spec"]["accessModes"]) for each in world.all(CLAIM)} == {("ReadWriteOnce",)}


def test_a_class_that_binds_at_once_is_told_the_node_and_a_claim_can_grow():
    world = World(values={"storageClassName": "eager"})
    world.classes = {
        "eager": {"metadata": {"name": "eager"}, "volumeBindingMode": "Immediate", "allowVolumeExpansion": True}
    }
    claim = world.settle().all(CLAIM, "weights")[0]
    assert claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"] == "turing"
    claim["status"] = {"phase": "Bound"}
    world.edit(model=HUB | {"storage": {"size": "200Gi"}}).settle()
    assert [each["spec"]["resources"]["requests"]["storage"] for each in world.all(CLAIM, "weights")] == [
        "200Gi",
        "137Gi",
    ]


def test_prefixes_go_on_the_cache_volume_only_when_asked_and_enlarge_its_claim():
    assert not any(flag.startswith("--prefix-cache") for flag in flags(World().settle().pods[0]))
    world = World(engine={"prefixCacheSize": "100Gi"}).settle()
    for pod in world.pods:
        mount = next(each for each in pod["spec"]["containers"][0]["volumeMounts"] if each["name"] == "cache")
        assert flags(pod)["--prefix-cache-dir"] == f"{mount['mountPath']}/prefixes"
        assert flags(pod)["--prefix-cache-size"] == str(100 << 30)
    assert {each["spec"]["resources"]["requests"]["storage"] for each in world.all(CLAIM, "cache")} == {"106496Mi"}
    assert World(engine={"prefixCacheSize": "100Gi", "enablePrefixCaching": False}).settle().reason == "InvalidSpec"


def test_a_refused_claim_is_reported():
    world = World().settle()
    refused = World()
    refused.refusals = {(CLAIM, claim_of(world.pods[1], "cache")): "exceeded quota"}
    assert refused.settle().message == "The claim for volta was refused: exceeded quota" and not refused.pods


@pytest.mark.parametrize("field", ["model", "cache"])
def test_one_claim_for_two_nodes_must_be_shareable(field):
    world = World(**{field: {"claimName": "shared"}})
    world.give_claim("shared")
    assert world.settle().reason == "WaitingForVolume" and "ReadWriteMany" in world.message and not world.pods
    world.give_claim("shared", "ReadWriteMany")
    assert [claim_of(pod, field) for pod in world.settle().pods] == ["shared", "shared"]


def test_a_claim_for_each_stage_leads_it_to_its_node_and_follows_it_to_the_front():
    nodes = [node("turing", "rtx8000", memory="30Gi"), node("volta-1", "v100"), node("volta-2", "v100")]
    world = World(nodes, model={"claimNames": ["a", "b"], "path": "qwen/nvfp4"})
    world.give_claim("a", only_on="turing")
    world.give_claim("b", only_on="volta-2")
    assert world.settle().where == ["volta-2", "turing"] and [claim_of(pod, "model") for pod in world.pods] == [
        "b",
        "a",
    ]
    assert "/srv/model/qwen/nvfp4" in flags(world.pods[0]) and dig(
        volume(world.pods[0], "model"), "persistentVolumeClaim", "readOnly"
    )
    world.give_claim("b", only_on="turing")
    assert "b cannot be mounted on volta-1 or volta-2" in world.edit(env=[]).settle().message


def test_host_paths():
    world = World(rig(), model={"hostPath": "/data/qwen"}, cache={"hostPath": "/data/cache"}).settle()
    assert [volume(world.pods[1], name)["hostPath"]["path"] for name in ("model", "cache")] == [
        "/data/qwen",
        "/data/cache",
    ]
    assert not world.all(CLAIM)


def test_the_status_says_whether_a_boot_was_warm():
    world = World()
    assert not world.settle().decision.settled
    world.health = {name_of(world.pods[0]): {"status": "ok", "warm": True, "boot_seconds": 21.04}}
    assert {"warm": True, "bootSeconds": 21.0}.items() <= world.step().status["placed"][
        0
    ].items() and world.decision.settled


def classes(*names, default=None):
    marked = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    return {
        name: {"metadata": {"name": name, "creationTimestamp": "1"} | (marked if name == default else {})}
        | {"provisioner": f"example.com/{name}"}
        for name in names
    }


@pytest.mark.parametrize("role", ["weights", "cache"])
@pytest.mark.parametrize(
    "default, notes, words",
    [
        ("slow", [note("ProvisioningFailed", "not enough free space")], "not enough free space"),
        ("slow", [], "example.com/slow has made no volume"),
        (None, [], "the cluster has no default"),
    ],
)
def test_a_volume_that_is_never_made_is_named_with_the_cause(role, default, notes, words):
    world = World()
    world.classes = classes("slow", default=default)
    world.fates["download" if role == "weights" else "engine"] = {"phase": "Pending"}
    claim = world.settle().all(CLAIM, role)[0]
    claim["status"], world.notes = {"phase": "Pending"}, {(CLAIM, name_of(claim)): notes}
    assert world.step(15).reason == "WaitingForVolume" and words in world.message and name_of(claim) in world.message
    assert claim in world.decision.puzzling


@pytest.mark.parametrize("where", ["spec", "chart"])
@pytest.mark.parametrize("serving", [True, False])
def test_a_changed_storage_class_is_obeyed(where, serving):
    world = World()
    world.classes = classes("slow", "fast", default="slow")
    world.fates["download"] = ended(0) if serving else {"phase": "Pending"}
    for claim in world.settle().all(CLAIM):
        claim["status"] = {"phase": "Bound" if serving else "Pending"}
    before, world.fates["download"] = world.pods, LOADING
    if where == "spec":
        world.edit(model=HUB | {"storage": {"storageClassName": "fast"}}, cache={"storageClassName": "fast"})
    else:
        world.values = Values(storage_class_name="fast")
        if serving:  # the chart restarts nothing by itself
            assert world.settle().reason == "Ready" and world.pods == before
            world.edit(env=[])
    assert world.settle().reason == "Downloading" and world.pods == before
    assert world.finish_downloads().reason == "Ready"
    assert [claim["spec"]["storageClassName"] for claim in world.all(CLAIM)] == ["fast"] * 4


def test_a_new_default_class_downloads_nothing_and_a_class_that_is_left_out_again_does():
    world = World()
    world.classes = classes("slow", "fast", default="slow")
    claims, world.classes = world.settle().all(CLAIM), classes("slow", "fast", default="fast")
    assert world.edit(env=[]).settle().all(CLAIM) == claims
    world = World(cache={"storageClassName": "slow"})
    world.classes = classes("slow", "fast", default="fast")
    world.settle().edit(cache={}).settle()
    assert {claim["spec"]["storageClassName"] for claim in world.all(CLAIM, "cache")} == {"fast"}


def test_jobs_get_a_private_ca_however_the_engine_does():
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("ca", "bundle", "scratch")]
    engine = {"name": "engine", "volumeMounts": mounts, "envFrom": [{"configMapRef": {"name": "proxy"}}]}
    engine["env"] = [{"name": "SSL_CERT_FILE", "value": "/bundle/all.pem"}]
    volumes = [
        {"name": "ca", "configMap": {"name": "ca"}},
        {"name": "bundle", "emptyDir": {}},
        {"name": "scratch", "persistentVolumeClaim": {"claimName": "scratch"}},
    ]
    first = [{"name": "join", "image": "j", "volumeMounts": mounts[:2]}, {"name": "other", "image": "o"}]
    overrides = {"containers": [engine], "volumes": volumes, "initContainers": first}
    world = World([node("a", "h100", 1)], stages=None, podOverrides={"spec": overrides}).settle()
    jobs = [each["spec"] for each in world.made if label(each, ROLE) in ("inspect", "download")]
    assert len(jobs) == 2
    for job in jobs:
        (container,) = job["containers"]
        assert [each for each in container["volumeMounts"] if each in mounts] == mounts[:2]
        assert [each for each in job["volumes"] if each in volumes] == volumes[:2]
        assert engine["env"][0] in container["env"] and container["envFrom"] == engine["envFrom"]
        assert job["initContainers"] == first[:1]
