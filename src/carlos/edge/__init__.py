"""The front of the box: takes visitors' requests through a door and streams them to the app."""

from carlos.edge.allocator import keep_buffers_on_the_heap, return_free_memory
from carlos.edge.doors import Doors, Stay
from carlos.edge.limits import EdgeLimits
from carlos.edge.server import Edge

__all__ = ["Doors", "Edge", "EdgeLimits", "Stay", "keep_buffers_on_the_heap", "return_free_memory"]
