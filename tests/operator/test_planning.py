"""From a spec and a cluster to a plan and its pods, for the real model's geometry."""

import re

import pytest

from flashover.plan.description import describe, expected_devices
from flashover.plan.planner import plan
from flashover.spec.cards import read_cards
from flashover.spec.settings import Settings
from flashover_operator.api.quantities import amount
from tests.operator.world import GPU, World, flags, inspection, node, resources, volume

GIB = 1 << 30
V100S = [{"nodeType": "v100-32gb", "gpus": 4}]


def test_the_mixed_rig_gets_uneven_stages_and_the_memory_that_they_need():
    world = World().settle()
    first, last = world.pods
    assert (world.reason, world.where, world.status["plan"]["summary"]) == (
        "Ready",
        ["turing", "volta"],
        "2xrtx8000,2xv100-32gb",
    )
    layers = [int(count) for count in flags(first)["--stage-layers"].split(",")]
    assert sum(layers) == 48 and layers[0] != layers[1] and flags(first)["--tensor-parallel-size"] == "2,2"
    assert flags(first) | {"--node-rank": "1"} == flags(last)
    assert flags(last)["--master-addr"] == f"{first['spec']['hostname']}.{first['spec']['subdomain']}.ai.svc"
    assert amount(resources(first)["requests"]["memory"]) - amount(resources(last)["requests"]["memory"]) > 46 * GIB
    for pod in first, last:
        assert resources(pod)["limits"] == {GPU: "2", "memory": resources(pod)["requests"]["memory"]}
        assert volume(pod, "shm")["emptyDir"] == {"medium": "Memory", "sizeLimit": "512Mi"}
    peers = world.objects["Service", first["spec"]["subdomain"]]["spec"]
    assert (peers["clusterIP"], peers["publishNotReadyAddresses"]) == ("None", True)


def test_a_pod_asks_for_what_flashover_plan_prints_and_an_allowance():
    census, rank_devices = inspection().census(None), expected_devices(read_cards("4xv100-32gb"), None)
    world = World([node("volta", "v100", 4)], stages=V100S).settle()
    settings = Settings(snapshot_host_memory=int(flags(world.pods[0])["--snapshot-host-memory"]))
    printed = describe(census, rank_devices, settings, plan(census, rank_devices, settings))
    assert printed["snapshots"]["host"] == 32
    assert 0 <= amount(resources(world.pods[0])["requests"]["memory"]) - printed["host_memory"] - 2 * GIB < 1 << 20
    assert int(flags(world.pods[0])["--ple-host-memory"]) == printed["ple"]["pinned"]
    assert world.status["plan"]["contextTokens"] == printed["context_tokens"]


@pytest.mark.parametrize("stages", ["listed", None])
@pytest.mark.parametrize(
    "turing, volta, where", [("30Gi", "128Gi", ["volta", "turing"]), ("128Gi", "30Gi", ["turing", "volta"])]
)
def test_the_table_goes_where_host_memory_suffices(stages, turing, volta, where):
    nodes = [node("turing", "rtx8000", 1, turing), node("volta", "v100", 2, volta)]
    listed = [{"nodeType": "rtx8000"}, {"nodeType": "v100-32gb", "gpus": 2}]
    world = World(nodes, stages=stages and listed).settle()
    assert world.where == where and world.status["plan"]["ple"] == "pinned 47.7 GiB"


def gaming_node(product, mebibytes, cards, memory):
    return node("pc", None, cards, memory, {f"{GPU}.product": product, f"{GPU}.memory": str(mebibytes)})


@pytest.mark.slow
@pytest.mark.parametrize("cards, prefixes", [(2, True), (1, False)])
def test_prefixes_get_memory_on_a_full_node_unless_experts_are_in_files(cards, prefixes):
    world = World([gaming_node("NVIDIA-GeForce-RTX-3090", 24576, cards, "62Gi")], stages=None).settle()
    assert (int(flags(world.pods[0])["--snapshot-host-memory"]) > 3 * GIB) == prefixes
    assert ("file" in world.status["plan"]["experts"]) != prefixes
    del world.objects[key := ("ControllerRevision", world.status["revision"])]
    assert key in world.step().objects


def test_a_spark_s_pod_requests_what_its_card_takes():
    (pod,) = World([gaming_node("NVIDIA-GB10", 122570, 1, "119Gi")], stages=None).settle().pods
    assert amount(resources(pod)["requests"]["memory"]) > 100 * GIB and "memory" not in resources(pod)["limits"]


def test_a_size_that_lost_its_unit_is_refused():
    world = World(engine={"expertHostMemory": "32"}).settle()
    assert world.reason == "InvalidSpec" and "32Gi" in world.message and "expertHostMemory" in world.message


@pytest.mark.parametrize(
    "path, folder, model",
    [("/m/a-Q4_0.gguf", "/m", "/srv/model:a-Q4_0.gguf"), ("/m:UD-IQ4_XS", "/m", "/srv/model:UD-IQ4_XS"),
     ("/m/12:00", "/m/12:00", "/srv/model")],
)  # fmt: skip
def test_a_host_path_may_name_one_gguf_model(path, folder, model):
    world = World(model={"hostPath": path}).settle()
    inspector = next(each for each in world.made if "-inspect-" in each["metadata"]["name"])
    assert (
        volume(world.pods[0], "model")["hostPath"]["path"] == folder == volume(inspector, "model")["hostPath"]["path"]
    )
    assert world.pods[0]["spec"]["containers"][0]["args"][0] == model == flags(inspector)["--folder"]


def test_a_small_host_leaves_the_table_in_its_files_and_the_page_cache_uncapped():
    world = World([node("volta", "v100", 4, "30Gi")], stages=V100S).settle()
    assert world.status["plan"]["ple"] == "file 47.7 GiB" and flags(world.pods[0])["--ple-host-memory"] == "0"
    assert resources(world.pods[0])["limits"] == {GPU: "4"}


@pytest.mark.parametrize(
    "nodes, taken, summary",
    [
        ([node("a", "h100", 8)], {}, "1xh100"),
        ([node("a", "v100"), node("b", "v100"), node("c", "h100", 1)], {}, "1xh100"),
        ([node("a", "v100"), node("b", "v100"), node("c", "h100", 1)], {"c": {GPU: 1}}, "2xv100-32gb,2xv100-32gb"),
        (
            [node("a", "v100"), node("b", "v100"), node("c", "h100", 1, unschedulable=True)],
            {},
            "2xv100-32gb,2xv100-32gb",
        ),
    ],
)
def test_the_operator_chooses_from_free_capacity(nodes, taken, summary):
    world = World(nodes, stages=None, engine={"maxModelLen": 32768})
    world.taken = taken
    assert (world.settle().reason, world.status["plan"]["summary"]) == ("Ready", summary)


def test_the_demo_takes_a_cpu_and_needs_no_job():
    world = World(model={"demo": True}, stages=None).settle()
    assert (
        world.status["plan"]["summary"] == "cpu"
        and [each for each in world.made if each["kind"] == "Pod"] == world.pods
    )
    assert GPU not in resources(world.pods[0])["limits"] and flags(world.pods[0])["--device"] == "cpu"
    assert world.pods[0]["spec"]["containers"][0]["image"] == "flashover:0.1.0-cpu"


def test_a_node_with_two_kinds_of_card_gives_them_all_to_one_pod():
    values = {"nodeTypes": {"rig": {"selector": {"rig": "yes"}, "cards": "2xrtx8000,2xv100-32gb"}}}
    nodes = [node("both", "v100", 4, labels={"rig": "yes"})]  # discovery sees only one of the kinds
    for stages in [{"nodeType": "rig"}], None:
        world = World(nodes, values, stages=stages).settle()
        (pod,) = world.pods
        assert resources(pod)["limits"][GPU] == "4" and len(world.status["plan"]["stages"][0]["layers"]) == 2
        assert not {"--stage-layers", "--tensor-parallel-size"} & flags(pod).keys()
    assert "Take all 4" in World(nodes, values, stages=[{"nodeType": "rig", "gpus": 2}]).settle().message


def test_a_named_type_brings_its_tolerations_runtime_and_image():
    kind = {"selector": {"rack": "7"}, "cards": "h100", "runtimeClassName": "nvidia", "variant": "cuda13"}
    image = {"registry": "example.com/ai", "digests": {"cuda13": "sha256:" + "0" * 64}, "pullSecrets": ["login"]}
    nodes = [node("a", gpus=2, labels={"rack": "7"}, taints=[{"key": "team", "value": "ai", "effect": "NoSchedule"}])]
    stages = [{"nodeType": "mine", "gpus": 2}]
    assert "a has the taint team" in World(nodes, {"nodeTypes": {"mine": kind}}, stages=stages).settle().message
    kind["tolerations"] = [{"key": "team", "value": "ai"}]
    spec = World(nodes, {"nodeTypes": {"mine": kind}, "image": image}, stages=stages).settle().pods[0]["spec"]
    assert (spec["runtimeClassName"], spec["imagePullSecrets"]) == ("nvidia", [{"name": "login"}])
    assert spec["containers"][0]["image"] == f"example.com/ai/flashover:0.1.0-cuda13@sha256:{'0' * 64}"
    assert [each["key"] for each in spec["tolerations"]] == [GPU, "team"]


@pytest.mark.parametrize(
    "labels, resource, summary, variant",
    [
        (
            {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.vram": "192G"},
            "amd.com/gpu",
            "1xmi300x",
            "rocm",
        ),
        ({f"{GPU}.product": "NVIDIA-Z9000", f"{GPU}.memory": "200000"}, GPU, "1xnvidia-z9000", "cuda12"),
    ],
)
def test_amd_and_unknown_cards_are_discovered(labels, resource, summary, variant):
    world = World([node("a", labels=labels, resource=resource)], stages=None).settle()
    assert world.status["plan"]["summary"] == summary and resources(world.pods[0])["limits"][resource] == "1"
    assert world.pods[0]["spec"]["containers"][0]["image"].endswith(variant)


@pytest.mark.parametrize(
    "nodes, spec, reason, words",
    [
        (
            None,
            {"stages": [{"nodeType": "v100-32gb", "gpus": 2}], "engine": {"expertDeviceMemory": "1Ti"}},
            "DoesNotFit",
            r"[\d.]+ GiB more than .* It would fit with no engine.expertDeviceMemory, or with 1 more v100-32gb",
        ),
        (
            [node("a", "v100")],
            {"stages": None, "engine": {"expertDeviceMemory": "1Ti"}},
            "DoesNotFit",
            "or with 1 more v100-32gb",
        ),
        (
            [node("a", "h100", 1)],
            {"stages": None, "engine": {"maxNumSeqs": 1000}},
            "DoesNotFit",
            r"It would fit with engine.maxNumSeqs \d+",
        ),
        (None, {"engine": {"dtype": "bfloat16"}}, "DoesNotFit", "has no bfloat16. Pass engine.dtype float16"),
        (
            None,
            {"engine": {"hfOverrides": {"num_hidden_layers": 64}}},
            "InvalidSpec",
            "layers that the checkpoint lacks",
        ),
        (None, {"stages": [{"nodeType": "v100"}]}, "UnknownNodeType", "Use one of cpu, rtx8000, v100-32gb"),
        (None, {"stages": [{"nodeType": "rtx8000"}, {"nodeType": "cpu"}]}, "InvalidSpec", "or all on CPUs"),
        ([node("a")], {"stages": None}, "WaitingForNodes", "No node has GPUs"),
        (
            [node("a", "v100", 4, "8Gi")],
            {"stages": V100S},
            "WaitingForMemory",
            r"[\d.]+ GiB of memory .* most free is 8.00 GiB",
        ),
        (None, {"cache": {"storageClassName": "fast"}}, "StorageClassNotFound", "no storage class fast"),
        (None, {"model": {"claimName": "weights"}}, "ClaimNotFound", "no claim weights"),
        (
            None,
            {
                "podOverrides": {
                    "spec": {"containers": [{"name": "engine", "resources": {"requests": {"cpu": "lots"}}}]}
                }
            },
            "InvalidSpec",
            "'lots' is not a quantity",
        ),
    ],
)
def test_what_cannot_run_is_explained_and_takes_nothing(nodes, spec, reason, words):
    world = World(nodes, **spec).settle()
    assert world.reason == reason and re.search(words, world.message), world.message
    assert not world.pods and not world.all("PersistentVolumeClaim")


@pytest.mark.parametrize("listed", [True, False])
def test_it_waits_for_gpus_that_are_taken_and_says_how_many(listed):
    world = World(**{} if listed else {"stages": None})
    world.taken = {"turing": {GPU: 2}, "volta": {GPU: 1 if listed else 2}}
    assert world.settle().reason == "WaitingForGPUs"
    assert world.message == "Waiting for 2 GPUs on a node of type rtx8000: the most free is 0."
    world.taken = {}
    assert world.settle().reason == "Ready"


def test_stages_of_unlike_width_find_the_one_way_onto_their_nodes():
    stages = [{"nodeType": "v100-32gb", "gpus": 2}, {"nodeType": "v100-32gb", "gpus": 4}]
    assert World([node("a", "v100", 4), node("b", "v100", 2)], stages=stages).settle().where == ["b", "a"]


def test_overrides_replace_a_source_and_may_mount_a_volume_twice():
    mounts = [{"name": "extra", "mountPath": f"/{part}", "subPath": part} for part in "ab"]
    volumes = [{"name": "extra", "configMap": {"name": "c"}}, {"name": "tmp", "hostPath": {"path": "/scratch"}}]
    container = {"name": "engine", "volumeMounts": mounts, "env": [{"name": "A", "value": "1"}]}
    world = World(
        env=[{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
        podOverrides={"spec": {"containers": [container], "volumes": volumes, "dnsPolicy": "Default"}},
    ).settle()
    engine = world.pods[0]["spec"]["containers"][0]
    assert all(mount in engine["volumeMounts"] for mount in mounts) and container["env"][0] in engine["env"]
    assert volumes[1] in world.pods[0]["spec"]["volumes"]
    assert {each["spec"]["dnsPolicy"] for each in world.made if each["kind"] == "Pod"} == {"Default"}


def test_settings_and_overrides_reach_the_pod_as_data():
    container = {"name": "engine", "resources": {"requests": {"cpu": "7"}}, "env": [{"name": "B", "value": "2"}]}
    world = World(
        engine={
            "servedModelName": "$(HOME); rm",
            "enablePrefixCaching": False,
            "hfOverrides": {"num_hidden_layers": 40},
            "pleDeviceMemory": "1Gi",
            "limitMmPerPrompt": {"video": 0},
        },
        apiKeySecret={"name": "keys", "key": "api"},
        env=[{"name": "A", "value": "$(B)"}],
        podOverrides={
            "metadata": {"labels": {"team": "ai", "serving.flashover.dev/stage": "9"}},
            "spec": {
                "priorityClassName": "high",
                "restartPolicy": "Always",
                "containers": [{"name": "proxy", "image": "p"}, container],
            },
        },
    ).settle()
    pod = world.pods[0]
    engine, proxy = pod["spec"]["containers"]
    assert engine["command"] == ["flashover", "serve"] and proxy == {"name": "proxy", "image": "p"}
    given = {"--served-model-name": "$$(HOME); rm", "--no-enable-prefix-caching": "", "--ple-device-memory": str(GIB)}
    assert given.items() <= flags(pod).items() and flags(pod)["--hf-overrides"] == '{"num_hidden_layers": 40}'
    assert flags(pod)["--limit-mm-per-prompt"] == '{"video": 0}'
    assert sum(map(int, flags(pod)["--stage-layers"].split(","))) == 40
    assert [(each["name"], each["value"]) for each in engine["env"]] == [("HOME", "/tmp"), ("A", "$$(B)"), ("B", "2")]
    assert volume(pod, "key")["secret"]["secretName"] == "keys"
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["labels"]["serving.flashover.dev/stage"]) == ("ai", "0")
    assert (pod["spec"]["priorityClassName"], pod["spec"]["restartPolicy"], pod["spec"]["enableServiceLinks"]) == (
        "high",
        "Never",
        False,
    )
    assert world.status["placed"][0]["seats"][0]["requests"]["cpu"] == 7000 and resources(pod)["limits"][GPU] == "2"
    assert [engine[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")] == [
        "/live",
        "/live",
        "/health",
    ]
    assert pod["spec"]["terminationGracePeriodSeconds"] > int(flags(pod)["--drain-timeout"])


@pytest.mark.parametrize(
    "resource, labels, words",
    [
        (
            GPU,
            {"product": "Tesla-P40", "memory": "24576", "compute.major": "6", "compute.minor": "1"},
            "Pascal (sm_61)",
        ),
        (GPU, {"product": "Tesla-P100-PCIE-16GB", "memory": "16384"}, "Tesla-P100-PCIE-16GB is a Pascal card"),
        ("amd.com/gpu", {"product-name": "AMD_Instinct_MI50_32GB", "vram": "32G"}, "is a gfx906 card"),
    ],
)
def test_a_node_whose_cards_are_too_old_is_named_and_never_planned_on(resource, labels, words):
    labels = {f"{resource}.{key}": value for key, value in labels.items()}
    world = World([node("old", gpus=8, labels=labels, resource=resource)], stages=None).settle()
    assert (world.reason, world.pods) == ("WaitingForNodes", []) and "On old, " in world.message
    assert words in world.message
