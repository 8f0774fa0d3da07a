"""Douglas–Peucker simplification of the boundaries in a strip, which preserves their topology.

An arc, the boundary between two FIXED vertices, is simplified once for both of its sides. A shortcut is taken only if
it passes over no other vertex, so no edges cross. It stays within the strip, so strips are independent.
"""

import math

import numpy as np
from numba import njit

from .nodes import ABSENT, FIXED, FREE, KEPT, LABEL, MAX_EDGE_LENGTH, NEXT, NONE, X, Y

_MIN_CLEARANCE = 0.1  # pixels between a shortcut and any other vertex, so that they don't cross in another CRS


@njit(nogil=True, cache=True)
def simplify_boundaries(
    nodes: np.ndarray, first_index: int, states: np.ndarray, top: int, pixel_width: float, pixel_height: float
) -> None:
    """Delete and unlink redundant nodes from `first_index` on. The pixel sizes are in units of the tolerance."""
    corners = np.empty(len(nodes) - first_index, np.int64)  # of each node, as an index into `flat_states`
    flat_states, width = states.reshape(-1), states.shape[1]
    for node in range(first_index, len(nodes)):
        corners[node - first_index] = (nodes[node, Y] - top) * width + nodes[node, X]
        if nodes[node, NEXT] < first_index:  # the boundary leaves the strip
            flat_states[corners[node - first_index]] = FIXED
    straight_arcs = {-1}  # by their ends; a second one between the same ends would collapse a patch
    arc, stack = np.empty(len(corners) + 1, np.int64), np.empty((len(corners) + 1, 2), np.int64)
    for step in range(3):  # arcs of a single edge, other arcs, and then rings that have no FIXED vertex
        for start in range(first_index, len(nodes)):
            node, arc[0], last = nodes[start, NEXT], corners[start - first_index], 1
            if node < first_index or flat_states[arc[0]] != (FREE if step == 2 else FIXED):
                continue
            arc[1] = corners[node - first_index]
            if flat_states[arc[1]] != (FREE if step else FIXED):
                continue
            flat_states[arc[0]] = FIXED
            while flat_states[arc[last]] == FREE:
                flat_states[arc[last]], node = KEPT, nodes[node, NEXT]
                last += 1
                arc[last] = corners[node - first_index]
            key = min(arc[0], arc[last]) * states.size + max(arc[0], arc[last])
            if _simplify_arc(arc, last, key in straight_arcs, stack, flat_states, width, pixel_width, pixel_height):
                straight_arcs.add(key)
    for node in range(first_index, len(nodes)):
        if flat_states[corners[node - first_index]] == ABSENT:
            nodes[node, LABEL] = NONE
            continue
        while nodes[node, NEXT] >= first_index and flat_states[corners[nodes[node, NEXT] - first_index]] == ABSENT:
            nodes[node, NEXT] = nodes[nodes[node, NEXT], NEXT]


@njit(nogil=True, cache=True)
def _simplify_arc(
    arc: np.ndarray,
    last: int,
    has_straight_twin: bool,
    stack: np.ndarray,
    states: np.ndarray,
    width: int,
    pixel_width: float,
    pixel_height: float,
) -> bool:
    """Set the redundant vertices of `arc[:last + 1]` to ABSENT, and return whether it became a single edge."""
    stack[0, 0], stack[0, 1], depth, split_count, first_split = 0, last, 1, 0, NONE
    is_ring = arc[0] == arc[last]
    while depth:
        depth -= 1
        start, end = stack[depth, 0], stack[depth, 1]
        if end - start < 2:
            continue
        max_distance, split = -1.0, start
        for index in range(start + 1, end):
            distance = _measure_distance(arc[index], arc[start], arc[end], width, pixel_width, pixel_height)
            if distance > max_distance:
                max_distance, split = distance, index
        # A ring is split in two, and then each half is split, so that it keeps an area.
        is_ring_half = (start == 0 and end == first_split) or (start == first_split and end == last)
        must_split = (is_ring or has_straight_twin) if split_count == 0 else (is_ring and is_ring_half)
        if max_distance <= 1 and not must_split:
            if _measure_distance(arc[end], arc[start], arc[start], width, 1.0, 1.0) > MAX_EDGE_LENGTH:
                split = (start + end) // 2
            elif _take_shortcut(arc[start : end + 1], states, width):
                continue
        first_split = first_split if split_count else split
        stack[depth, 1], stack[depth + 1, 0], stack[depth + 1, 1] = split, split, end
        depth, split_count = depth + 2, split_count + 1
    return split_count == 0


@njit(nogil=True, cache=True)
def _take_shortcut(chain: np.ndarray, states: np.ndarray, width: int) -> bool:
    """Delete the inner vertices of `chain`, unless another vertex lies between it and its chord, or near the chord."""
    start, end = chain[0], chain[-1]
    left, right, top, bottom = width, 0, start // width, 0
    for corner in chain:
        left, right = min(left, corner % width), max(right, corner % width)
        top, bottom = min(top, corner // width), max(bottom, corner // width)
    for corner in chain[1:-1]:
        states[corner] = ABSENT
    for y in range(top, bottom + 1):
        for x in range(left, right + 1):
            other = y * width + x
            if states[other] == ABSENT or other == start or other == end:  # noqa: SIM109
                continue
            is_enclosed, x0, y0 = False, end % width, end // width
            for corner in chain:
                x1, y1 = corner % width, corner // width
                if (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
                    is_enclosed = not is_enclosed
                x0, y0 = x1, y1
            if is_enclosed or _measure_distance(other, start, end, width, 1.0, 1.0) < _MIN_CLEARANCE:
                for corner in chain[1:-1]:
                    states[corner] = KEPT
                return False
    return True


@njit(nogil=True, cache=True)
def _measure_distance(corner: int, start: int, end: int, width: int, x_scale: float, y_scale: float) -> float:
    """Return the distance from `corner` to the segment from `start` to `end`."""
    x, y = (corner % width - start % width) * x_scale, (corner // width - start // width) * y_scale
    dx, dy = (end % width - start % width) * x_scale, (end // width - start // width) * y_scale
    fraction = min(1.0, max(0.0, (x * dx + y * dy) / (dx * dx + dy * dy))) if start != end else 0.0
    return math.sqrt((x - fraction * dx) ** 2 + (y - fraction * dy) ** 2)
