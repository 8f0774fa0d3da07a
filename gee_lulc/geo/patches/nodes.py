"""The linked lists of boundary vertices that tracing and simplification share."""

# The columns of a node array. A vertex has one node for each patch around it, and those nodes are adjacent.
X, Y, NEXT, LABEL = range(4)
NONE = -1  # as NEXT, the successor is not read yet; as LABEL, the node is deleted
# The state of each pixel corner. A FREE vertex lies between two patches only, and a KEPT one survived simplification.
ABSENT, FREE, FIXED, KEPT = range(4)
# In pixels. A straight edge is curved in another CRS, and one this short strays by a small fraction of a pixel.
MAX_EDGE_LENGTH = 128
