"""The one graph that every front end builds and every pass rewrites."""

from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Node, Stage, Value
from opreg.graph.sizes import Size, fixed

__all__ = ["Builder", "Graph", "Node", "Size", "Stage", "Value", "fixed"]
