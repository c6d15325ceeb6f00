"""Speed comparisons, the GPU check and the kill drill. See README.md in this folder."""

import os

os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing lightly would call its maker's server
