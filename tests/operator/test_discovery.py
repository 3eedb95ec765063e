"""From a node's labels to its type, or to the reason why it has none."""

from dataclasses import replace

import pytest

from flashover.spec.cards import CARDS
from flashover_operator.api.values import Values
from flashover_operator.reconcile.discovery import Fleet
from tests.operator.world import GPU, World, ended, names, node, resources

AMD, GKE = "amd.com/gpu", "cloud.google.com/gke"
H100 = {f"{GPU}.product": "NVIDIA-H100-80GB-HBM3", f"{GPU}.memory": "81559"}
V100 = {f"{GPU}.product": "Tesla-V100-SXM2-32GB", f"{GPU}.memory": "32768"}
P40 = {f"{GPU}.product": "Tesla-P40", f"{GPU}.memory": "24576", f"{GPU}.compute.major": "6"}
SLICED = {f"{GPU}.product": "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", f"{GPU}.memory": "40192"}
AMD64 = {"image": {"architectures": ["amd64"]}}


def fleet(labels, **values):
    return Fleet(Values.model_validate(AMD64 | values), {"a": node("a", labels=labels)})


@pytest.mark.parametrize(
    "labels, name, gib, bfloat16",
    [
        ({f"{GKE}-accelerator": "nvidia-tesla-v100"}, "v100-16gb", 15.7, False),
        ({f"{GKE}-accelerator": "nvidia-tesla-a100"}, "a100-40gb", 39.3, True),
        ({f"{GKE}-accelerator": "nvidia-a100-80gb"}, "a100-80gb", 79.1, True),
        ({f"{GKE}-accelerator": "nvidia-h100-mega-80gb"}, "h100", 79.2, True),
        ({f"{GKE}-accelerator": "nvidia-h200-141gb"}, "h200", 139.8, True),
        ({f"{GKE}-accelerator": "nvidia-tesla-t4-vws"}, "t4", 14.5, False),
        ({f"{GKE}-accelerator": "nvidia-l4"}, "l4", 21.9, True),
        ({f"{GKE}-accelerator": "nvidia-rtx-pro-6000"}, "rtxpro6000", 94.9, True),
        ({f"{GKE}-accelerator": "nvidia-b200"}, "nvidia-b200", 173.6, True),
        ({f"{GKE}-accelerator": "nvidia-tesla-v100"} | V100, "v100-32gb", 31.7, False),
        (
            {f"{GKE}-accelerator": "nvidia-h100-80gb", f"{GKE}-gpu-partition-size": "3g.40gb"},
            "nvidia-h100-80gb-mig-3g-40gb",
            34.9,
            True,
        ),
        (SLICED, "nvidia-h100-80gb-hbm3-mig-3g-40gb", 38.1, True),
        ({f"{GPU}.product": "NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", f"{GPU}.memory": "40192"}, None, 38.1, True),
        ({f"{GPU}.product": "NVIDIA-RTX-A6000", f"{GPU}.memory": "46068"}, "a6000", 43.6, True),  # with ECC on
        ({f"{AMD}.device-id": "74b5", f"{AMD}.vram": "191G"}, "amd-74b5", 185.3, True),
        ({f"{AMD}.product-name": "AMD_Instinct_MI210", f"{AMD}.vram": "64G"}, "mi210", 63.9, True),
    ],
)
def test_cards_are_found_at_their_true_size(labels, name, gib, bfloat16):
    found = fleet(labels)
    ((its, kind),) = ((its, kind) for its, kind in found.types.items() if kind.cards)
    assert found.members[its] == ["a"] and (its == name if name else "mig" in its) and not found.passed_over
    assert (round(kind.listed[0].memory / 2**30, 1), kind.listed[0].bfloat16) == (gib, bfloat16)


@pytest.mark.parametrize(
    "labels, words",
    [
        (P40, "Pascal"),
        ({f"{GKE}-accelerator": "nvidia-tesla-p100"}, "Pascal"),
        ({f"{AMD}.product-name": "AMD_Radeon_PRO_W7900", f"{AMD}.vram": "48G"}, "neither gfx90a nor gfx942"),
        ({f"{AMD}.product-name": "AMD_Instinct_MI100", f"{AMD}.vram": "32G"}, "neither gfx90a nor gfx942"),
        (H100 | {"kubernetes.io/arch": "arm64"}, "the processor is arm64"),
        (H100 | {"kubernetes.io/os": "windows"}, "the system is windows"),
        (H100 | {f"{GPU}.replicas": "4"}, "shared"),
        (H100 | {f"{GPU}.product": "NVIDIA-H100-80GB-HBM3-SHARED"}, "shared"),
        ({f"{GKE}-accelerator": "nvidia-l4", f"{GKE}-gpu-sharing-strategy": "mps"}, "shared"),
        (H100 | {"nvidia.com/cuda.driver.major": "470"}, "the driver is 470"),
        ({f"{GKE}-accelerator": "nvidia-z9000"}, "no label gives the memory"),
        ({}, "no label says what the cards are"),
    ],
)
def test_a_node_that_the_image_cannot_run_on_is_passed_over_and_the_status_says_why(labels, words):
    world = World([node("odd", gpus=8, labels=labels)], AMD64, stages=None).settle(2)
    assert (world.reason, world.all("Pod")) == ("WaitingForNodes", []) and words in world.message
    world.nodes["good"] = node("good", "h100", 1)
    assert world.settle(6).where == ["good"]
    (why,) = world.status["passedOver"]
    assert why.startswith("On odd, ") and words in why


@pytest.mark.parametrize(
    "kind, labels, words",
    [
        ({"cards": "rtx3090"}, P40, "Pascal"),
        ({"cards": "h100"}, SLICED, "has 39.2 GiB, and the type mine says 79.2 GiB"),
        ({"cards": "v100-32gb", "variant": "cuda13"}, V100, "cannot run the cuda13 image"),
        ({"cards": "h100", "variant": "cuda13"}, H100 | {"nvidia.com/cuda.driver.major": "550"}, "needs 580"),
        ({}, H100 | {"kubernetes.io/arch": "arm64"}, "arm64"),
    ],
)
def test_a_named_type_does_not_take_a_node_whose_labels_belie_it(kind, labels, words):
    found = fleet(labels, nodeTypes={"mine": kind})
    assert found.members["mine"] == [] and words in found.passed_over["a"]


def test_arm64_nodes_are_used_once_the_images_are_for_them():
    found = fleet(H100 | {"kubernetes.io/arch": "arm64"}, image={"architectures": ["amd64", "arm64"]})
    assert found.members == {"cpu": ["a"], "h100": ["a"]} and found.types["h100"].image == "cuda13"


def test_a_named_type_on_arm64_must_take_the_image_that_there_is_for_it():
    labels, image = {"kubernetes.io/arch": "arm64"}, {"architectures": ["arm64"]}
    assert "take cuda13" in fleet(labels, image=image, nodeTypes={"gh": {"cards": "h100"}}).passed_over["a"]
    assert fleet(labels, image=image, nodeTypes={"gh": {"cards": "h100", "variant": "cuda13"}}).members["gh"] == ["a"]


def test_mig_slices_are_never_joined():
    nodes = [node(name, gpus=7, labels=SLICED) for name in "ab"]
    stages = [{"nodeType": "nvidia-h100-80gb-hbm3-mig-3g-40gb", "gpus": 4}]
    assert "cannot work together" in World(nodes, stages=stages).settle(3).message
    world = World(nodes, {"nodeTypes": {}}, model={"demo": True}, stages=None, engine={"maxNumSeqs": 2}).settle()
    assert resources(world.pods[0])["limits"][GPU] == "1"


def test_the_mixed_mig_strategy_gives_a_type_for_each_size():
    resource = "nvidia.com/mig-3g.40gb"
    nodes = [node("a", labels=H100 | {f"{resource}.memory": "40192"}, resource=resource)]
    world = World(nodes, {"nodeTypes": {}}, model={"demo": True}, stages=None).settle()
    assert resources(world.pods[0])["limits"][resource] == "1"


@pytest.mark.parametrize(
    "name, cards, words",
    [
        ("mine", "v100-23gb", "Did you mean v100-32gb"),
        ("mine", "0xh100", "from 1 to 64"),
        ("Mine", "h100", "small letters"),
    ],
)
def test_a_mistake_in_one_node_type_is_named_and_all_else_goes_on(name, cards, words):
    types = {"mine": {"cards": "h100", "selector": {"kubernetes.io/hostname": "a"}}}
    nodes = [node("a", gpus=1), node("b", "h100", 1)]
    running = World(nodes, {"nodeTypes": types}, stages=[{"nodeType": "mine"}]).settle()
    broken = {"nodeTypes": types | {name: types["mine"] | {"cards": cards}}}
    running.values, before = Values.model_validate(broken), names(running)
    running.pods[0]["status"] = ended(1)
    assert running.settle(seconds=1).reason == "Ready" and names(running) != before
    assert words in running.status["passedOver"][0]
    assert World(nodes, broken, stages=None).settle().reason == "Ready"
    if name == "mine":
        new = World(nodes, broken, stages=[{"nodeType": "mine"}]).settle()
        assert new.reason == "InvalidNodeType" and words in new.message


def test_a_card_with_less_memory_than_the_catalogues_keeps_its_other_facts_and_any_card_its_name():
    (card,) = fleet({f"{GPU}.product": "NVIDIA-GB10", f"{GPU}.memory": "122570"}).types["spark"].listed
    assert card.memory < CARDS["spark"].memory and replace(card, memory=CARDS["spark"].memory) == CARDS["spark"]
    assert fleet({f"{GPU}.product": "Acme-9", f"{GPU}.memory": "8192"}).types["acme-9"].listed[0].name == "acme-9"


def test_a_faulty_type_without_a_selector_leaves_the_discovered_ones_alone():
    world = World(values={"nodeTypes": {"bad": {"cards": "v100-23gb"}}}).settle()
    assert world.reason == "Ready" and "v100-23gb" in world.status["passedOver"][0]
