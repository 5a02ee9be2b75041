"""A network's jaxpr as a flat graph, which can be reordered, cut and run in parts."""
