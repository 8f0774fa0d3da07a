"""A sorting network, which sorts many short series at once with no branch."""


def list_comparators(size: int) -> list[tuple[int, int]]:
    """Return the index pairs of Batcher's merge exchange network (Knuth 5.2.2M) for `size` values."""
    steps: list[tuple[int, int]] = []
    top = p = 1 << max(size - 1, 1).bit_length() - 1
    while p:
        q, r, distance = top, 0, p
        while distance:
            steps += [(i, i + distance) for i in range(size - distance) if i & p == r]
            distance, q, r = q - p, q // 2, p
        p //= 2
    return steps
