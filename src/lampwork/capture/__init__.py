"""Our own capture: watches one real call, and turns it into guards, a graph and effects."""
