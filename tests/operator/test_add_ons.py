"""The examples for other projects' resources name what the operator really makes."""

import re

import pytest
import yaml

from flashover_operator.api import schemas
from flashover_operator.api.names import STAGE, dig, label
from tests.operator.world import World
from tests.promises import surface
from tools.setup_env import ROOT


def example(name):
    return list(yaml.safe_load_all((ROOT / "examples/kubernetes/add-ons" / f"{name}.yaml").read_text()))


@pytest.fixture(scope="module")
def world():
    return World(service={"inferencePool": {}}).settle()


def test_the_routes_lead_to_the_models_service_and_to_paths_that_it_has(world):
    service = world.objects["Service", "qwen"]["spec"]
    for route in example("httproute")[0], example("inference-pool")[-1]:
        *pooled, rest = route["spec"]["rules"]
        assert rest["backendRefs"] == [{"name": "qwen", "port": service["ports"][0]["port"]}]
        paths = {f"route POST {match['path']['value']}" for rule in pooled for match in rule["matches"]}
        assert paths <= surface.listed()


def test_the_pool_holds_the_first_pod_of_each_replica(world):
    model, route = example("inference-pool")
    assert model["spec"]["service"] == world.resource["spec"]["service"]
    made, (backend,) = world.objects["InferencePool", "qwen"], route["spec"]["rules"][0]["backendRefs"]
    assert backend == {"group": made["apiVersion"].partition("/")[0], "kind": made["kind"], "name": "qwen"}
    pool = made["spec"]
    selector = pool["selector"]["matchLabels"].items()
    (member,) = [pod for pod in world.all("Pod") if selector <= pod["metadata"]["labels"].items()]
    assert label(member, STAGE) == "0" and len(world.pods) == 2
    assert member["spec"]["containers"][0]["ports"][0]["containerPort"] == pool["targetPorts"][0]["number"]


def test_the_scaler_has_a_scale_subresource_to_drive_and_gauges_to_read(world):
    scaler, crd = example("keda")[0]["spec"], schemas.crd()["spec"]
    (version,) = crd["versions"]
    target = {"apiVersion": f"{crd['group']}/{version['name']}", "kind": crd["names"]["kind"], "name": "qwen"}
    assert scaler["scaleTargetRef"] == target
    scale = {key: dig(world.resource, *path.split(".")[1:]) for key, path in version["subresources"]["scale"].items()}
    assert scale["specReplicasPath"] == scale["statusReplicasPath"] == 1
    assert "serving.flashover.dev/deployment=qwen" in scale["labelSelectorPath"]  # an autoscaler refuses to do without
    names = [re.search(r"flashover_\w+", each["metadata"]["query"])[0] for each in scaler["triggers"]]
    assert names[0] == "flashover_requests_waiting" and {f"metric {name} gauge" for name in names} <= surface.listed()
