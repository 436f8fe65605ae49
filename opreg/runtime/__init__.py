"""Running a graph: a schedule for each shape, and planned buffers for a shape that returns."""
