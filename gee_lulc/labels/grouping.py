"""Find spatial groups: training shapes of one class that sample the same patch, which a split must not divide.

A group's id is the index of its first shape.
"""

import numpy as np
import shapely

_TOUCHING_PIXELS = 1.01  # shapes within this distance sample adjacent pixels
_CLUSTER_GAP_RATIO = 2  # of the gap between clusters to the spacing within them
_MAX_PART_GAP_PIXELS = 32  # between the parts of one feature
_MAX_FEATURE_FRACTION = 0.5  # of a class's shapes; a feature with more parts is a dissolved class
_MAX_COMPONENT_FRACTION = 2 / 3  # of a class's shapes; a larger component of near duplicates is a spectral gradient
_NEIGHBOUR_COUNT = 12
_REFERENCE_PAIR_COUNT = 20_000
_FALSE_DISCOVERY_RATE = 0.05
_MAX_DUPLICATE_DISTANCE = 0.25  # squared spectral distance, as a fraction of the median of the reference pairs


def group_connected_shapes(
    shapes: np.ndarray, class_indices: np.ndarray, feature_ids: np.ndarray, pixel_size: float
) -> np.ndarray:
    """Return a group id for each shape, joining shapes of one class that touch or are nearby parts of one feature.

    The parts of a feature that holds most of its class's shapes, as after a dissolve, are joined only if they touch.
    `pixel_size` is in the units of the shapes' CRS.
    """
    _, feature_indices, part_counts = np.unique(feature_ids, return_inverse=True, return_counts=True)
    part_counts, class_sizes = part_counts[feature_indices], np.bincount(class_indices)[class_indices]
    part_indices = np.flatnonzero((part_counts > 1) & (part_counts <= _MAX_FEATURE_FRACTION * class_sizes))
    touching_edges = _link_nearby_shapes(shapes, class_indices, _TOUCHING_PIXELS * pixel_size)
    part_edges = _link_nearby_shapes(shapes[part_indices], feature_ids[part_indices], _MAX_PART_GAP_PIXELS * pixel_size)
    return _label_components(len(shapes), np.hstack([touching_edges, part_indices[part_edges]]))


def group_clustered_shapes(
    shapes: np.ndarray, class_indices: np.ndarray, group_ids: np.ndarray, spectra: np.ndarray, pixel_size: float
) -> np.ndarray:
    """Return `group_ids` with the shapes of each cluster merged. Evenly scattered shapes stay separate.

    A cluster is either surrounded by an unsampled area, or consists of neighbours whose `spectra`, shape
    (shape_count, band_count), are near duplicates compared with the distant shapes of their class.
    """
    if len(shapes) < 4:
        return _link_equal_ids(group_ids)[1]
    centroids = shapely.get_coordinates(shapely.centroid(shapes))
    edges = _triangulate_points(centroids)
    gaps = shapely.distance(*shapes[edges]) / pixel_size
    cluster_ids = _find_isolated_clusters(edges, gaps, len(np.unique(class_indices)))
    neighbour_edges = _deduplicate_edges(np.hstack([edges, _link_nearest_points(centroids)]), len(shapes))
    class_masks = (class_indices == index for index in np.unique(class_indices))
    duplicate_edges = np.hstack(
        [_link_duplicate_spectra(neighbour_edges, centroids, spectra, mask) for mask in class_masks]
    )
    cluster_edges = _link_cluster_members(cluster_ids * (class_indices.max() + 1) + class_indices, duplicate_edges)
    return _label_components(len(shapes), np.hstack([_link_equal_ids(group_ids), cluster_edges, duplicate_edges]))


def compute_group_means(group_indices: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """Return the mean of each of `columns` by group, shape (group_count, column_count). No group may be empty."""
    sums = np.column_stack([np.bincount(group_indices, column) for column in columns])
    return sums / np.bincount(group_indices)[:, None]


def _link_cluster_members(cluster_ids: np.ndarray, duplicate_edges: np.ndarray) -> np.ndarray:
    """Return edges that join the shapes of each cluster, except those with near duplicates only in other clusters.

    Such a shape lies where several patches meet, and joining it would chain those patches into one group.
    """
    is_internal = cluster_ids[duplicate_edges[0]] == cluster_ids[duplicate_edges[1]]
    excluded_indices = np.setdiff1d(duplicate_edges[:, ~is_internal], duplicate_edges[:, is_internal])
    member_indices = np.setdiff1d(np.arange(len(cluster_ids)), excluded_indices)
    return member_indices[_link_equal_ids(cluster_ids[member_indices])]


def _link_nearby_shapes(shapes: np.ndarray, ids: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the edges (2, edge_count) between `shapes` that have equal `ids` and are within `max_distance`."""
    edges = shapely.STRtree(shapes).query(shapes, "dwithin", max_distance)
    return edges[:, ids[edges[0]] == ids[edges[1]]]


def _link_nearest_points(points: np.ndarray) -> np.ndarray:
    """Return the edges (2, edge_count) from each of `points` to its nearest neighbours, including itself."""
    from scipy.spatial import KDTree

    _, neighbours = KDTree(points).query(points, min(_NEIGHBOUR_COUNT + 1, len(points)))
    return np.array([np.indices(neighbours.shape)[0].ravel(), neighbours.ravel()])


def _triangulate_points(points: np.ndarray) -> np.ndarray:
    """Return the edges (2, edge_count) of the Delaunay triangulation of `points`, with the lower index first."""
    from scipy.spatial import Delaunay

    # QJ perturbs the input deterministically, so that collinear points can be triangulated.
    offsets, neighbours = Delaunay(points - points.mean(axis=0), qhull_options="QJ").vertex_neighbor_vertices
    edges = np.array([np.repeat(np.arange(len(points)), np.diff(offsets)), neighbours])
    return edges[:, edges[0] < edges[1]]


def _find_isolated_clusters(edges: np.ndarray, gaps: np.ndarray, class_count: int) -> np.ndarray:
    """Return single-linkage cluster ids at the first distance where the cluster count reaches a plateau.

    For scattered shapes the count decreases steadily as the distance increases, and each shape gets its own id.
    """
    from scipy.sparse import coo_array, csgraph

    shape_count = edges.max() + 1
    gaps = gaps.clip(_TOUCHING_PIXELS)
    graph = coo_array((gaps, tuple(edges.astype(np.int32))), shape=(shape_count, shape_count))
    distances = np.sort(csgraph.minimum_spanning_tree(graph).data)
    cluster_counts, wider_gap_counts = (
        shape_count - np.searchsorted(distances, ratio * distances, "right") for ratio in (1, _CLUSTER_GAP_RATIO)
    )
    disjoint_count = shape_count - np.count_nonzero(distances <= _TOUCHING_PIXELS)
    min_counts = np.maximum(0.8 * cluster_counts, 2 * class_count)
    is_plateau = (cluster_counts <= disjoint_count / 2) & (wider_gap_counts >= min_counts)
    max_gap = _CLUSTER_GAP_RATIO * distances[is_plateau][0] if is_plateau.any() else 0
    return _label_components(shape_count, edges[:, gaps <= max_gap])


def _link_duplicate_spectra(
    edges: np.ndarray, centroids: np.ndarray, spectra: np.ndarray, class_mask: np.ndarray
) -> np.ndarray:
    """Return the `edges` within one class whose `spectra` are more similar than chance explains.

    An edge's p-value is the fraction of the class's spatially distant pairs that are at least as similar. The
    Benjamini-Hochberg procedure selects the significant edges, so independent shapes are rarely linked.
    """
    edges = edges[:, class_mask[edges].all(axis=0)]
    if not edges.size:
        return edges
    reference_pairs = _sample_distant_pairs(centroids, np.flatnonzero(class_mask))
    reference_distances = np.sort(np.append(_compute_squared_distances(spectra, reference_pairs), 0))
    distances = _compute_squared_distances(spectra, edges)
    p_values = np.interp(distances, reference_distances, np.linspace(0, 1, len(reference_distances)))
    sorted_p_values = np.sort(p_values)
    critical_values = _FALSE_DISCOVERY_RATE * np.arange(1, len(p_values) + 1) / len(p_values)
    max_p_value = sorted_p_values[sorted_p_values <= critical_values].max(initial=-1)
    edges = edges[:, (p_values <= max_p_value) & (distances < _MAX_DUPLICATE_DISTANCE * np.median(reference_distances))]
    component_ids = _label_components(len(spectra), edges)
    return edges[:, np.bincount(component_ids)[component_ids[edges[0]]] <= _MAX_COMPONENT_FRACTION * class_mask.sum()]


def _sample_distant_pairs(points: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the more distant half of a random sample of distinct pairs of `indices`, shape (2, pair_count)."""
    pairs = _deduplicate_edges(np.random.default_rng(0).choice(indices, (2, _REFERENCE_PAIR_COUNT)), len(points))
    distances = _compute_squared_distances(points, pairs)
    return pairs[:, distances >= np.median(distances)]


def _compute_squared_distances(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return ((vectors[pairs[0]] - vectors[pairs[1]]) ** 2).sum(axis=1)


def _deduplicate_edges(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return each undirected edge once, with the lower index first, and without self-loops."""
    lower, upper = np.sort(edges[:, edges[0] != edges[1]], axis=0).astype(np.int64)
    return np.array(np.divmod(np.unique(lower * node_count + upper), node_count))


def _link_equal_ids(ids: np.ndarray) -> np.ndarray:
    """Return an edge from each index to the first index with the same value in `ids`."""
    _, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.array([np.arange(len(ids)), first_indices[inverse]])


def _label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the lowest node index in each node's connected component."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count, node_count))
    return _link_equal_ids(csgraph.connected_components(graph, directed=False)[1])[1]
