"""Several recipes in one launch. Each rank leaves what each `main` gave in the folder named first."""

import importlib
import json
import os
import sys
from pathlib import Path

from common.errors import UsageError

returned = []
for script, flags in json.loads(sys.argv[2]):
    try:
        returned.append(importlib.import_module(script).main(flags))
    except UsageError as error:
        returned.append(str(error))
Path(sys.argv[1], f"returned-{os.environ['RANK']}.json").write_text(json.dumps(returned))
