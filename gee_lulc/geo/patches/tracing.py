"""Trace the boundaries of patches. Memory holds one strip, and the boundaries of the patches that reach its last row.

Both sides of a boundary have the same vertices, so the polygons form a valid coverage.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numba import njit
from rasterio.windows import Window

from ..grid import Grid
from .labelling import label_patches
from .nodes import FIXED, FREE, LABEL, MAX_EDGE_LENGTH, NEXT, NONE, X, Y
from .simplification import simplify_boundaries

_UP, _RIGHT, _DOWN, _LEFT = range(4)  # the edges at a vertex


@dataclass(frozen=True)
class TracedPatches:
    codes: np.ndarray
    hectares: np.ndarray
    vertices: np.ndarray  # (column, row) of closed rings. Shells are anticlockwise if rows run south
    ring_ranges: np.ndarray  # (start, stop) in `vertices`, ordered by patch with each shell first
    ring_counts: np.ndarray  # of each patch


def trace_patches(
    strips: Iterable[np.ndarray], grid: Grid, nodata: int, tolerance_metres: float = 0
) -> Iterator[TracedPatches]:
    """Yield each patch once it is complete. `strips` are the uint16 rows of `grid`, from the top."""
    top, nodes = 0, np.empty((0, 4), np.int32)
    last_row, open_ids = np.full(grid.width + 2, nodata, np.uint16), np.zeros(grid.width + 2, np.int64)
    open_hectares, column_ends = np.zeros(1), np.full((2, grid.width + 1), NONE, np.int32)
    for strip in chain(strips, [np.full((1, grid.width), nodata, np.uint16)]):
        codes = np.vstack([last_row, np.pad(strip, ((0, 0), (1, 1)), constant_values=nodata)])
        tile = grid.crop_window(Window(0, min(top, grid.height - 1), grid.width, len(strip)))
        labels, labels_by_id, patch_codes, hectares = label_patches(codes, open_ids, tile)
        np.add.at(hectares, labels_by_id, open_hectares)
        nodes[:, LABEL] = labels_by_id.take(nodes[:, LABEL])

        # There is at most one node for each side of an edge. `resize` avoids a copy of the pending nodes.
        first_index = len(nodes)
        edge_count = np.count_nonzero(codes[1:] != codes[:-1]) + np.count_nonzero(codes[:, 1:] != codes[:, :-1])
        nodes.resize((first_index + 2 * edge_count, 4), refcheck=False)
        states = np.zeros((len(strip), grid.width + 1), np.uint8)
        node_count = _append_nodes(codes, labels, nodata, top, nodes, first_index, column_ends, states)
        if tolerance_metres:
            pixel_sizes = np.array(tile.measure_pixel_metres()) / tolerance_metres
            simplify_boundaries(nodes[:node_count], first_index, states, top, *pixel_sizes)

        open_labels, open_ids = np.unique(labels[-1], return_inverse=True)
        ids_by_label = np.full(len(patch_codes), NONE, np.int32)
        ids_by_label[open_labels] = np.arange(len(open_labels))
        vertices, rings = _extract_rings(nodes[:node_count], ids_by_label)
        nodes.resize((_compact_nodes(nodes[:node_count], ids_by_label, column_ends), 4), refcheck=False)
        top, last_row, open_hectares = top + len(strip), codes[-1], hectares[open_labels]
        if len(rings):
            rings = rings[np.argsort(rings[:, 2], kind="stable")]
            closed_labels, ring_counts = np.unique(rings[:, 2], return_counts=True)
            yield TracedPatches(
                patch_codes[closed_labels], hectares[closed_labels], vertices, rings[:, :2].copy(), ring_counts
            )


@njit(nogil=True, cache=True)
def _append_nodes(
    codes: np.ndarray,
    labels: np.ndarray,
    nodata: int,
    top: int,
    nodes: np.ndarray,
    node_count: int,
    column_ends: np.ndarray,
    states: np.ndarray,
) -> int:
    """Add and link the nodes at the top corners of `codes[1:]`, set their `states`, and return the new node count.

    `column_ends` holds the nodes at the top of each column's unfinished edge: the one that leaves by it, and the one
    that is entered by it.
    """
    leaving_right = entered_from_right = NONE
    for row in range(codes.shape[0] - 1):
        for x in range(codes.shape[1] - 1):
            north_west, north_east = codes[row, x], codes[row, x + 1]
            south_west, south_east = codes[row + 1, x], codes[row + 1, x + 1]
            up, right = north_west != north_east, north_east != south_east
            down, left = south_west != south_east, north_west != south_west
            is_straight = (not (left or right) and (not up or (top + row) % MAX_EDGE_LENGTH != 0)) or (
                left and not (up or down) and x % MAX_EDGE_LENGTH != 0
            )
            if is_straight:
                continue
            edges = up + 2 * right + 4 * down + 8 * left
            leaving_above, entered_above = column_ends[0, x], column_ends[1, x]
            leaving_left, entered_left = leaving_right, entered_from_right
            states[row, x] = FREE if up + right + down + left == 2 else FIXED
            for entry in range(4):  # each sector runs clockwise from the edge `entry` to the next edge
                if not edges >> entry & 1:
                    continue
                pixel = row + (entry == _RIGHT or entry == _DOWN), x + (entry <= _RIGHT)  # noqa: SIM109
                if codes[pixel] == nodata:
                    states[row, x] = FIXED
                    continue
                node, successor, exit_edge = node_count, NONE, (entry + 1) % 4
                node_count += 1
                while not edges >> exit_edge & 1:
                    exit_edge = (exit_edge + 1) % 4
                if entry == _UP:
                    nodes[leaving_above, NEXT] = node
                elif entry == _LEFT:
                    nodes[leaving_left, NEXT] = node
                elif entry == _DOWN:
                    column_ends[1, x] = node
                else:
                    entered_from_right = node
                if exit_edge == _UP:
                    successor = entered_above
                elif exit_edge == _LEFT:
                    successor = entered_left
                elif exit_edge == _DOWN:
                    column_ends[0, x] = node
                else:
                    leaving_right = node
                nodes[node, X], nodes[node, Y] = x, top + row
                nodes[node, NEXT], nodes[node, LABEL] = successor, labels[pixel]
    return node_count


@njit(nogil=True, cache=True)
def _extract_rings(nodes: np.ndarray, ids_by_label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Delete the nodes of the patches that have no id. Return their vertices, and each ring's start, stop and label."""
    closed_count = 0
    for node in range(len(nodes)):
        label = nodes[node, LABEL]
        if label == NONE or ids_by_label[label] != NONE:
            continue
        closed_count += 1
        # Where a patch touches itself at a corner, crossing over splits a ring that would be invalid into two.
        for other in range(node + 1, min(node + 3, len(nodes))):
            if nodes[other, X] == nodes[node, X] and nodes[other, Y] == nodes[node, Y] and nodes[other, LABEL] == label:
                nodes[node, NEXT], nodes[other, NEXT] = nodes[other, NEXT], nodes[node, NEXT]
    vertices, rings = np.empty((closed_count * 4 // 3, 2), np.int32), np.empty((closed_count // 3, 3), np.int64)
    vertex_count = ring_count = 0
    for first in range(len(nodes)):  # in scan order, so a patch's first ring is its shell
        label = nodes[first, LABEL]
        if label == NONE or ids_by_label[label] != NONE:
            continue
        node, rings[ring_count, 0] = first, vertex_count
        while True:
            vertices[vertex_count, 0], vertices[vertex_count, 1] = nodes[node, X], nodes[node, Y]
            vertex_count += 1
            if nodes[node, LABEL] == NONE:
                break
            nodes[node, LABEL] = NONE
            node = nodes[node, NEXT]
        rings[ring_count, 1], rings[ring_count, 2] = vertex_count, label
        ring_count += 1
    return vertices[:vertex_count], rings[:ring_count]


@njit(nogil=True, cache=True)
def _compact_nodes(nodes: np.ndarray, ids_by_label: np.ndarray, column_ends: np.ndarray) -> int:
    """Move the remaining nodes to the front, replace their labels with ids, and return their count."""
    new_indices, node_count = np.empty(len(nodes) + 1, np.int32), 0
    new_indices[NONE] = NONE
    for node in range(len(nodes)):
        new_indices[node] = NONE
        if nodes[node, LABEL] != NONE:
            new_indices[node] = node_count
            nodes[node_count, X], nodes[node_count, Y] = nodes[node, X], nodes[node, Y]
            nodes[node_count, NEXT], nodes[node_count, LABEL] = nodes[node, NEXT], ids_by_label[nodes[node, LABEL]]
            node_count += 1
    for node in range(node_count):
        nodes[node, NEXT] = new_indices[nodes[node, NEXT]]
    for side in range(2):
        for x in range(column_ends.shape[1]):
            column_ends[side, x] = new_indices[column_ends[side, x]]
    return node_count
