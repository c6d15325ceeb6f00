"""Building small sources in every form, and reading them back."""

import csv
import io
import tarfile
import zipfile

import numpy as np

from common.config import RunConfig
from readers.images import IMAGE_EXTENSIONS
from readers.reading import Reading
from readers.sources import index_sources
from readers.speech import index_corpus, read_utterances
from readers.splits import index_splits
from recipes.asr.data import write_wav


def as_bytes(files):
    """`files` maps names to contents, or lists names, each of which is then its own content."""
    pairs = files.items() if isinstance(files, dict) else [(name, name) for name in files]
    return {name: content if isinstance(content, bytes) else content.encode() for name, content in pairs}


def folder(root, files):
    for name, content in as_bytes(files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def tar(path, files, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", **options) as archive:
        for name, content in as_bytes(files).items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 0.5  # a fraction needs an extended header, where the format has them
            archive.addfile(info, io.BytesIO(content))
    return path


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in as_bytes(files).items():
            archive.writestr(name, content)
    return path


def content(sample):
    with sample.open() as file:
        return file.read().decode()


def samples_of(source, extensions=IMAGE_EXTENSIONS, **columns):
    return list(index_sources([(str(source), Reading(extensions, **columns))])[0])


def splits(source, extensions=IMAGE_EXTENSIONS, **settings):
    return index_splits(RunConfig(data=str(source), output_dir="nowhere", **settings), extensions, demo=list)


def wav(tmp_path, seconds=0.2):
    write_wav(tmp_path / ".tone.wav", 0.5 * np.sin(np.arange(round(16_000 * seconds)) / 5))
    return (tmp_path / ".tone.wav").read_bytes()


def utterances(source, text_column=None, **settings):
    cfg = RunConfig(data=str(source), output_dir="nowhere", **settings)
    return list(read_utterances(cfg, str(source), text_column))


def corpus(source, text_column=None, **settings):
    return index_corpus(RunConfig(data=str(source), output_dir="nowhere", **settings), str(source), text_column)


def listed(script, tmp_path, *flags):
    """The rows that a script's --list_data writes."""
    script.main([*map(str, flags), "--list_data", str(tmp_path / "listing.csv"), "--output_dir", str(tmp_path / "run")])
    with (tmp_path / "listing.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
