"""The chart's values, which the operator reads as its configuration. The chart's schema is generated from them."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, field_validator

from flashover.spec.cards import CardType, read_cards
from flashover_operator.api.model import Model, Name, Size, Toleration
from flashover_operator.api.names import Object

Variant = Literal["cuda12", "cuda13", "rocm", "cpu"]
NVIDIA, AMD = "nvidia.com/gpu", "amd.com/gpu"


class Section(Model):
    model_config = ConfigDict(extra="forbid")


class Images(Section):
    registry: str = ""
    engine: str = "flashover"
    operator: str = "flashover-operator"
    tag: Annotated[str, Field(pattern=r"^\w[\w.-]{0,100}$")] = "0.1.0"
    digests: dict[Literal[Variant, "operator"], Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]] = {}
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    pull_secrets: list[Name] = []

    def reference(self, which: Variant | Literal["operator"]) -> str:
        name = f"{self.operator}:{self.tag}" if which == "operator" else f"{self.engine}:{self.tag}-{which}"
        pinned = f"@{self.digests[which]}" if which in self.digests else ""
        return f"{self.registry.rstrip('/')}/{name}{pinned}".lstrip("/")


class NodeType(Section):
    selector: dict[str, str] = {}
    tolerations: list[Toleration] = []
    cards: str | None = None
    """One kind of card, or the whole list of a node that has several. Left out, the engine uses the CPU."""
    resource_name: str | None = None
    runtime_class_name: Name | None = None
    variant: Variant | None = None
    memory: Size = "2Gi"
    """Of a pod without cards."""

    @field_validator("cards")
    @classmethod
    def _known(cls, cards: str | None) -> str | None:
        if cards is not None:
            read_cards(cards)
        return cards

    @property
    def listed(self) -> list[CardType]:
        return read_cards(self.cards) if self.cards else []

    @property
    def mixed(self) -> bool:
        return len(set(self.listed)) > 1

    @property
    def resource(self) -> str | None:
        return self.resource_name or (NVIDIA if self.cards else None)

    @property
    def image(self) -> Variant:
        return self.variant or ("cpu" if not self.cards else "rocm" if self.resource == AMD else "cuda12")

    @property
    def tolerates(self) -> list[Object]:
        """Clusters commonly taint GPU nodes with the resource's own name."""
        own = [{"key": self.resource, "operator": "Exists", "effect": "NoSchedule"}] if self.resource else []
        return own + [each.dump() for each in self.tolerations]


class Discovery(Section):
    enabled: bool = True
    tolerations: list[Toleration] = []
    runtime_class_name: Name | None = None


class Switch(Section):
    enabled: bool = False


class Labelled(Switch):
    labels: dict[str, str] = {}


class OperatorPod(Section):
    resources: Object = {}
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []
    pod_annotations: dict[str, str] = {}


class Values(Section):
    image: Images = Images()
    scope: Literal["cluster", "namespace"] = "cluster"
    node_types: dict[str, NodeType] = {"cpu": NodeType()}
    discovery: Discovery = Discovery()
    storage_class_name: str = ""
    network_policy: Switch = Switch(enabled=True)
    crd: Switch = Switch(enabled=True)
    service_monitor: Labelled = Labelled()
    dashboard: Labelled = Labelled()
    operator: OperatorPod = OperatorPod()
    parents: Object = Field({}, alias="global")
    """Helm passes these down when the chart is a dependency."""
