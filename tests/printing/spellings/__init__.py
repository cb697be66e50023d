"""More ways to write output. Those in ONE_GRAPH need no graph break; the rest may take one."""

from printing.spellings import building_text, control_flow, destinations, used_text
from printing.spellings.props import MAY_BREAK, ONE_GRAPH

__all__ = ["MAY_BREAK", "ONE_GRAPH", "building_text", "control_flow", "destinations", "used_text"]
