"""The user's required anti-affinity. The scheduler applies it both ways: to a new pod, and to those that come later."""

from collections.abc import Collection

from flashover_operator.api.names import Object, dig
from flashover_operator.api.selectors import matches


def repelling(body: Object) -> list[Object]:
    return dig(body, "affinity", "podAntiAffinity", "requiredDuringSchedulingIgnoredDuringExecution", default=[])


def exempt(body: Object, key: str, values: Collection[str]) -> None:
    """Narrow each term, so that it goes on repelling all pods but those with one of these labels.

    An empty selector means every pod, and a missing one means none. A key in `matchLabelKeys` may not be named twice.
    """
    for term in repelling(body) if values else ():
        if (selector := term.get("labelSelector")) is not None and key not in (term.get("matchLabelKeys") or ()):
            others = {"key": key, "operator": "NotIn", "values": sorted(values)}
            selector["matchExpressions"] = [*(selector.get("matchExpressions") or ()), others]


def repels(pod: Object, newcomer: Object) -> bool:
    """Whether a term of the pod selects the other's labels."""
    selectors = (term.get("labelSelector") for term in repelling(pod["spec"]))
    return any(each is not None and matches(each, newcomer["metadata"]["labels"]) for each in selectors)
