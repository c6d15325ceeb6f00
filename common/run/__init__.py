"""`Run`, and the orders in which it can feed a training set."""

from ..data._orders import Bucketed, Shuffled
from ..data._reuse import Reuse, Reused
from ._run import Run

__all__ = ["Bucketed", "Reuse", "Reused", "Run", "Shuffled"]
