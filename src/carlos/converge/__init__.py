"""Makes the box match the catalog's declarations."""

from carlos.converge.claims import Claims
from carlos.converge.converger import Converger
from carlos.converge.handovers import Handovers
from carlos.converge.mover import Mover
from carlos.converge.removal import Remover

__all__ = ["Claims", "Converger", "Handovers", "Mover", "Remover"]
