"""The binomial tree that broadcast goes down and reduce comes up."""


def binomial_tree(rank: int, size: int, root: int) -> tuple[int | None, list[int]]:
    """A rank's parent, and its children from the nearest to the farthest."""
    place, children, step = (rank - root) % size, [], 1
    while step < size and not place & step:
        if place + step < size:
            children.append((rank + step) % size)
        step *= 2
    return ((rank - step) % size if place else None), children
