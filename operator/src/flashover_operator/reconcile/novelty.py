"""What a new pod has that no replica has run with. Where no check can run, nothing else says that it will work."""

from collections.abc import Iterable

from flashover_operator.api.names import Object, dig
from flashover_operator.api.records import Revision
from flashover_operator.api.status import Seat
from flashover_operator.render.checks import NOT_FOR_A_REHEARSAL, OF_THE_POD

# Placement and the API server's dry run judge these, or a check would leave them out too.
_JUDGED = {*OF_THE_POD, "tolerations", "nodeSelector", "terminationGracePeriodSeconds", "priorityClassName"}
_JUDGED_IN_A_CONTAINER = {*NOT_FOR_A_REHEARSAL, "resources", "name", "image"}
_ONE_OF_MANY = ("the image ", "the node ")  # leaving one of these behind is no risk


def novelties(revision: Revision, stage: int, node: str, known: Iterable[tuple[Revision, list[Seat]]]) -> list[str]:
    """Name what differs from every known pod, in the words of the spec. What has been taken away counts too."""
    new = _traits(revision, stage, node)
    old = [_traits(its, at, seat.node) for its, seats in known for at, seat in enumerate(seats)]
    gone = [name for traits in old for name in traits if not name.startswith(_ONE_OF_MANY)]
    names = dict.fromkeys([*new, *gone])
    return [name for name in names if not any(traits.get(name) == new.get(name) for traits in old)]


def _traits(revision: Revision, stage: int, node: str) -> Object:
    """All that only a start can try. The planner has judged the engine's other flags."""
    body, spec = revision.templates[stage].spec, revision.spec or {}
    overrides = dict(dig(spec, "podOverrides", "spec", default={}))
    traits = {
        f"the image {each.get('image')}": True for each in body["containers"] + body.get("initContainers", [])
    } | {
        f"the node {node}": True,
        "imagePullSecrets": body.get("imagePullSecrets"),
        "runtimeClassName": body.get("runtimeClassName"),
        "model": revision.inspected,
        "cache": (revision.cache.claim_name, revision.cache.host_path),
        "apiKeySecret": spec.get("apiKeySecret"),
        "engine.prefixCacheSize": bool(dig(spec, "engine", "prefixCacheSize")),
        "env": spec.get("env"),
        "engine.chatTemplate": dig(spec, "engine", "chatTemplate"),
    }
    for kind in "containers", "initContainers":
        for container in overrides.pop(kind, None) or ():
            own = {key: value for key, value in container.items() if key not in _JUDGED_IN_A_CONTAINER}
            traits |= {f"{key} of the container {container['name']}": value for key, value in own.items()}
    traits |= {key: value for key, value in overrides.items() if key not in {*_JUDGED, *traits, "readinessGates"}}
    return {name: value for name, value in traits.items() if value}
