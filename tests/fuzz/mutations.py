"""Valid JSON with a few parts replaced. That reaches far deeper into a reader than JSON made from nothing."""

import copy

from hypothesis import strategies as st

AWKWARD = [
    None,
    True,
    0,
    -1,
    1.5,
    2**64,
    1e308,
    float("nan"),
    "",
    "a",
    "\ud800",
    "<|im_end|>",
    [],
    {},
    [[]],
    [{}],
    {"": 0},
]


def _places(value):
    """Yield each container with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def mutated(draw, original):
    value = copy.deepcopy(original)
    parts = [holder[key] for holder, key in _places(original)]
    for _ in range(draw(st.integers(1, 3))):
        holder, key = draw(st.sampled_from(list(_places(value)) or [([0], 0)]))
        if draw(st.integers(0, 4)):
            holder[key] = copy.deepcopy(draw(st.sampled_from(AWKWARD) | st.sampled_from(parts) | st.text(max_size=5)))
        else:
            del holder[key]
    return value
