"""Makes the box match the catalog's declarations."""

from carlos.converge.converger import Converger
from carlos.converge.mover import Mover
from carlos.converge.removal import Remover

__all__ = ["Converger", "Mover", "Remover"]
