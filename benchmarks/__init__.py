"""Speed comparisons, the GPU check and the kill drill. See docs/performance.md."""

import os

os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing lightly would call its maker's server
