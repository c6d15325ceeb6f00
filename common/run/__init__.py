"""`Run`, and the orders in which it can feed a training set."""

from common.orders import Bucketed, Reuse, Reused, Shuffled
from common.run.run import Run

__all__ = ["Bucketed", "Reuse", "Reused", "Run", "Shuffled"]
