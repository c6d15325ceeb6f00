# SHIM
from recipes.asr.transcripts import worst_transcripts


def transcripts(files, said, heard):  # type: ignore[no-untyped-def]
    return worst_transcripts(files, said, heard, [None] * len(files))
