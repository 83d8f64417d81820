"""Takes turns between sources, each in proportion to its share. Any place is found without those before it.

The sources are the leaves of a Huffman tree. Each fork deals its places to its two branches as evenly as can be, so
it is less than one off in any stretch. A fork's error reaches a source scaled by the source's share of that fork, and
in such a tree those sum to less than 4. Saved loader state relies on the turns staying as they are.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from batchwire.native.jit import Ints, Records, brief_kernel, routine

MOST_PLACES = 2**50
"""Up to here, a float64 counts places exactly enough."""

_NODE = np.dtype([("light", np.int64), ("heavy", np.int64), ("parent", np.int64), ("fraction", np.float64)])
"""A fork gives `fraction` of its places, which is at most half, to the `light` branch. A source has no branches."""


class Interleaving:
    """An endless sequence of sources. A source's *turn* is the number of places that it has had before."""

    def __init__(self, shares: Sequence[float]) -> None:
        self._sources = len(shares)
        nodes = [[-1, -1, -1, 0.0] for _ in shares]
        waiting = sorted((share, source) for source, share in enumerate(shares) if share)
        while len(waiting) > 1:
            (light_share, light), (heavy_share, heavy) = heapq.heappop(waiting), heapq.heappop(waiting)
            nodes[light][2] = nodes[heavy][2] = len(nodes)
            heapq.heappush(waiting, (light_share + heavy_share, len(nodes)))
            nodes.append([light, heavy, -1, light_share / (light_share + heavy_share)])
        self._nodes, self._root = np.array(list(map(tuple, nodes)), _NODE), waiting[0][1]

    def turns_at(self, places: Ints) -> tuple[Ints, Ints]:
        """Returns the source at each place, and its turn."""
        return _turns_at(self._nodes, self._root, places)

    def places_of(self, sources: Ints, turns: Ints) -> Ints:
        """The inverse of `turns_at`. A source without a share has no place, and must not be asked for."""
        return _places_of(self._nodes, sources, turns)

    def counts(self, places: int) -> Ints:
        """Returns how many of the first places each source has."""
        counts = np.zeros(len(self._nodes), np.int64)
        counts[self._root] = places
        for fork in reversed(range(self._sources, len(self._nodes))):
            light, heavy, _, fraction = self._nodes[fork].item()
            counts[light] = int(counts[fork] * fraction + 0.5)
            counts[heavy] = counts[fork] - counts[light]
        return counts[: self._sources]


@routine
def _dealt(places: int, fraction: float, to_light: bool) -> int:
    """How many of a fork's first places one branch gets."""
    light = int(places * fraction + 0.5)
    return light if to_light else places - light


@brief_kernel
def _turns_at(nodes: Records, root: int, places: Ints) -> tuple[Ints, Ints]:
    sources, turns = np.empty(len(places), np.int64), np.empty(len(places), np.int64)
    for i in range(len(places)):
        node, place = root, places[i]
        while nodes[node]["light"] >= 0:
            fork = nodes[node]
            light = _dealt(place, fork["fraction"], True)
            if _dealt(place + 1, fork["fraction"], True) > light:
                node, place = fork["light"], light
            else:
                node, place = fork["heavy"], place - light
        sources[i], turns[i] = node, place
    return sources, turns


@brief_kernel
def _places_of(nodes: Records, sources: Ints, turns: Ints) -> Ints:
    places = np.empty(len(turns), np.int64)
    for i in range(len(turns)):
        node, turn = sources[i], turns[i]
        while nodes[node]["parent"] >= 0:
            fork = nodes[nodes[node]["parent"]]
            is_light, fraction = fork["light"] == node, fork["fraction"]
            place = max(int((turn + 0.5) / (fraction if is_light else 1 - fraction)) - 3, 0)  # Never too far.
            while _dealt(place + 1, fraction, is_light) <= turn:
                place += 1
            node, turn = nodes[node]["parent"], place
        places[i] = turn
    return places
