"""From a tensor graph to kernels: fusion, layouts, loop orders and the memory plan."""
