"""The CRD and the chart's schema, generated from the models."""

from typing import Any

from pydantic import BaseModel

from flashover_operator.api.names import GROUP, KIND, PLURAL, VERSION, Object
from flashover_operator.api.spec import Spec
from flashover_operator.api.status import Status
from flashover_operator.api.values import Values

_LONGEST_NAME = 40  # leaves room in a host name for a replica, its restarts and a stage
_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("Ready", "integer", ".status.readyReplicas", 0),
    ("Replicas", "integer", ".spec.replicas", 0),
    ("Status", "string", f"{_READY}.reason", 0),
    ("Stages", "string", ".status.plan.summary", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Message", "string", f"{_READY}.message", 0),
    ("Address", "string", ".status.address", 1),
    ("Warm", "boolean", ".status.placed[0].warm", 1),
    ("Revision", "string", ".status.revision", 1),
)


def crd() -> Object:
    spec, status = _structural(Spec), _structural(Status)
    spec["properties"]["replicas"]["default"] = 1  # for the scale subresource; any other default would alter `intent`
    name_rule = {
        "rule": f"self.metadata.name.matches('^[a-z]([-a-z0-9]{{0,{_LONGEST_NAME - 2}}}[a-z0-9])?$')",
        "message": f"The name is also a Service's. Use at most {_LONGEST_NAME} small letters, digits and hyphens, "
        "beginning with a letter.",
    }
    schema = {
        "type": "object",
        "description": "A model served by Flashover.",
        "required": ["spec"],
        "properties": {"metadata": {"type": "object"}, "spec": spec, "status": status},
        "x-kubernetes-validations": [name_rule],
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    columns = [dict(zip(("name", "type", "jsonPath", "priority"), column, strict=True)) for column in _COLUMNS]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["fmd"]},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, "scale": scale},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def values_schema() -> Object:
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | _inlined(Values, open_objects={})


def _structural(model: type[BaseModel]) -> Object:
    return _inlined(model, open_objects={"x-kubernetes-preserve-unknown-fields": True})


def _inlined(model: type[BaseModel], open_objects: Object) -> Object:
    """Kubernetes takes no references and no unions, and an optional field is one that is left out."""
    whole = model.model_json_schema(by_alias=True)

    def inline(node: Object) -> Object:
        if "anyOf" in node:
            return inline(node["anyOf"][0] | {key: value for key, value in node.items() if key != "anyOf"})
        if "$ref" in node:
            named = whole["$defs"][node["$ref"].rpartition("/")[2]]
            return inline(named | {key: value for key, value in node.items() if key != "$ref"})
        done: dict[str, Any] = {key: value for key, value in node.items() if key not in ("$defs", "title", "default")}
        if "properties" in done:
            done["properties"] = {name: inline(each) for name, each in done["properties"].items()}
        if done.get("additionalProperties") is True:
            del done["additionalProperties"]
            done |= open_objects
        return done | {key: inline(done[key]) for key in ("items", "additionalProperties") if done.get(key)}

    return inline(whole)
