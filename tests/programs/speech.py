"""Several runs of train_asr.py in one launch."""

import json
import sys

import train_asr

for flags in json.loads(sys.argv[1]):
    train_asr.main(flags)
