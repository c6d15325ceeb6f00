"""The index: what it holds, when it is built again, and the orders that follow its blocks."""

import hashlib
import io
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_weights, fork, make_photos, snapshot
from layouts import folder, tar

from common.config import RunConfig
from common.errors import UsageError
from common.hardware import make_accelerator
from common.orders import Bucketed, Layout, Shuffled, Windows
from common.run import Run
from readers import reading, shards
from readers import saved as _saved
from readers.images import IMAGE_EXTENSIONS
from readers.index import Index
from readers.read_ahead import blocks_of
from readers.samples import Files, Sample
from readers.speech import index_corpus
from readers.splits import fingerprint, index_splits, spread, with_labels
from readers.trees import scan_tar
from recipes.asr.data import Buckets

WORDS = ["a", "b/c", "\u00e9", "e\u0301", "\u732b", "\udcff", "007", " "]


def random_samples(seed, count=60):
    rng, stores = random.Random(seed), [Files("one"), Files("two")]

    def word():
        return "".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    def maybe(value):
        return value if rng.random() < 0.6 else None

    def sample(mask):
        return Sample(word(), rng.choice(stores), size=rng.randrange(10**12), key=rng.randrange(99), mask=mask)

    samples = [sample(maybe(sample(None))) for _ in range(count)]
    for each in samples:
        each.label, each.split, each.text, each.group = maybe(rng.choice(WORDS)), maybe("val"), maybe(""), maybe(word())
        each.rating, each.span, each.channel = maybe(rng.random()), maybe((0.5, float("inf"))), maybe(0)
        each.problem = maybe(word())
    return samples


@pytest.mark.parametrize("seed", range(5))
def test_samples_come_back_as_they_went_in(tmp_path, seed):
    samples = random_samples(seed)
    joined = Index.join([Index.of(samples[:1]), Index.of([]), Index.of(samples[1:])])
    joined.write(tmp_path / "index")
    index = Index.open(tmp_path / "index", joined.stores)
    assert list(index) == [index[i] for i in range(-60, 0)] == samples
    assert list(index[50:5:-3][2:] + index[:2]) == samples[50:5:-3][2:] + samples[:2]
    assert list(pickle.loads(parcel := pickle.dumps(index[::2]))) == samples[::2] and len(parcel) < 1000


@pytest.mark.parametrize("seed", range(5))
def test_choices_and_digests_are_those_that_checkpoints_hold(seed):
    def digest(texts):
        spelled = (unicodedata.normalize("NFC", text).encode("utf-8", "surrogateescape") + b"\0" for text in texts)
        return hashlib.sha256(b"".join(spelled)).hexdigest()[:16]

    samples = random_samples(seed)
    ranked = sorted(samples, key=lambda sample: (sample.label or "", digest([sample.name])))
    assert list(spread(Index.of(samples), 12)) == ranked[2::5]
    facts = fingerprint(samples)
    assert facts["file names or order"] == digest(s.name + ("#t=0.5" if s.span else "") for s in samples)
    assert facts["labels"] == digest(s.label or "" for s in samples)
    assert facts["file sizes"] == digest(str(s.size) for s in samples)
    assert facts["ratings"] == digest(f"{i}:{s.rating}" for i, s in enumerate(samples) if s.rating is not None)


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_tar_reader_agrees_with_pythons_or_names_the_damage(tmp_path, form):
    rng = random.Random(form)
    names = [f"{'d' * rng.choice([1, 120])}/{rng.choice(WORDS[:5])}{i}.jpg" for i in range(12)]
    data = tar(
        tmp_path / "a.tar", {name: rng.randbytes(rng.choice([0, 5, 512])) for name in names}, format=form
    ).read_bytes()
    members, problems = scan_tar(io.BytesIO(data))
    assert [member.name for member in members] == names and not problems
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        members, problems = scan_tar(io.BytesIO(damaged))
        if not problems:
            with tarfile.open(fileobj=io.BytesIO(damaged)) as archive:
                assert [member[:3] for member in members] == [
                    (entry.name, entry.offset_data, entry.size) for entry in archive
                ]


def test_the_processes_that_index_shards_need_no_torch():
    code = "import sys, readers.shards; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(shards.__file__).parents[1]).returncode == 0


def test_processes_index_shards_as_one_does(tmp_path, monkeypatch, capsys):
    for number in range(4):
        tar(tmp_path / f"{number}.tar", [f"{split}/{'ab'[number % 2]}/{number}.jpg" for split in ("train", "val")])
    (tmp_path / "1.tar").write_bytes((tmp_path / "1.tar").read_bytes() + bytes(20_000))
    cfg = RunConfig(data=str(tmp_path), max_skipped=1)
    alone, said = index_splits(cfg, IMAGE_EXTENSIONS, list), capsys.readouterr().out
    monkeypatch.setattr(shards, "_WORTH_PROCESSES", 0)
    monkeypatch.setattr(shards, "cpu_count", lambda: 2)
    shared = index_splits(cfg, IMAGE_EXTENSIONS, list)
    assert (list(shared.train), list(shared.val), shared.classes) == (list(alone.train), list(alone.val), alone.classes)
    assert capsys.readouterr().out == said
    assert [sample.label for sample in alone.val] == list("abab") and "1.tar has" in said
    with pytest.raises(UsageError, match=r"1\.tar has .* zeros"):
        index_splits(RunConfig(data=str(tmp_path)), IMAGE_EXTENSIONS, list)


@pytest.fixture
def launches(tmp_path, monkeypatch):
    """Each call is a launch that goes ahead. It returns what it has read, and whether it built the index."""
    make, made = _saved._make, []
    monkeypatch.setattr(_saved, "_make", lambda *args: made.append(1) or make(*args))

    def launch(read=lambda cfg, run: index_splits(cfg, IMAGE_EXTENSIONS, list), **settings):
        cfg = RunConfig(**{"data": str(tmp_path / "data"), "output_dir": str(tmp_path / "run")} | settings)
        made.clear()
        with Run(cfg, make_accelerator(cfg)) as run:
            found = read(cfg, run)
            run.start(Shuffled([{}]), metric="none", state={})
        return found, bool(made)

    return launch


def later(path):
    """Some file systems' clocks tick more slowly than a test runs."""
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


CHANGES = {
    "a new shard": lambda data: later(tar(data / "deep/er/9.tar", ["c/9.jpg"]).parent),
    "a shard of the same size": lambda data: later(tar(data / "0.tar", ["c/0.jpg", "c/1.jpg"])),
    "a shard less": lambda data: (data / "2.tar").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_shards_are_indexed_once_and_again_when_they_change(tmp_path, launches, capsys, change):
    for number, label in enumerate("abb"):
        tar(tmp_path / f"data/{number}.tar", [f"{label}/0.jpg", f"{label}/1.jpg"])
    (tmp_path / "data/deep/er").mkdir(parents=True)
    untouched, (first, built) = snapshot(tmp_path / "data"), launches()
    said = capsys.readouterr().out
    again, rebuilt = launches()
    assert built and not rebuilt and list(again.train) == list(first.train) and again.classes == ["a", "b"]
    assert capsys.readouterr().out == said and snapshot(tmp_path / "data") == untouched
    CHANGES[change](tmp_path / "data")
    changed, built = launches()
    fresh = index_splits(RunConfig(data=str(tmp_path / "data")), IMAGE_EXTENSIONS, list)
    assert built and list(changed.train) == list(fresh.train) != list(first.train)
    assert len(list((tmp_path / "run/.plainloop.samples").glob("index-*"))) == 1


def test_manifests_sidecars_flags_and_damage_all_count(tmp_path, launches):
    data = folder(tmp_path / "data", {"0.jpg": "x", "1.jpg": "y", "0.cls": "a", "1.cls": "b"})
    manifest = (
        folder(tmp_path / "lists", {"a.csv": "file,label,other\n../data/0.jpg,a,y\n../data/1.jpg,b,z\n"}) / "a.csv"
    )
    assert launches()[0].classes in (["a", "b"], ["b", "a"])
    later(folder(data, {"1.cls": "c"}) / "1.cls")
    assert set(launches()[0].classes) == {"a", "c"}
    assert [launches(data=str(manifest))[1] for _ in range(2)] == [True, False]
    later(folder(manifest.parent, {"a.csv": manifest.read_text().replace(",b,", ",d,")}) / "a.csv")
    assert set(launches(data=str(manifest))[0].classes) == {"a", "d"}
    assert set(launches(data=str(manifest), label_column="other")[0].classes) == {"y", "z"}
    (saved,) = (tmp_path / "run").glob(".plainloop.samples/index-*/samples.arrow")
    saved.unlink()
    saved.write_bytes(b"damaged")
    assert [launches(data=str(manifest), label_column="other")[1] for _ in range(2)] == [True, False]


def test_of_many_loose_files_a_sample_is_checked_unless_changes_are_expected(tmp_path, launches, monkeypatch):
    monkeypatch.setattr(reading, "_MOST_LOOSE_FILES", 4)
    data = folder(tmp_path / "data", [f"{i}.jpg" for i in range(10)])
    launches()
    (data / "1.jpg").write_text("mended, and longer")
    assert not launches()[1]
    found, built = launches(accept_changes=True)
    assert built and 18 in [sample.size for sample in found.train + found.val]


def test_what_follows_from_a_large_index_is_worked_out_once(tmp_path, launches, monkeypatch):
    def read(cfg, run):
        found = with_labels(index_splits(cfg, IMAGE_EXTENSIONS, list))
        return found.fingerprints(), found.counts, list(found.probe_set(3))

    folder(tmp_path / "data", [f"{label}/{i}.jpg" for label in ("a", "b", "unlabelled") for i in range(6)])
    small = launches(read, val_share=0.3)[0]
    monkeypatch.setattr(_saved, "_LARGE", 5)
    assert launches(read, val_share=0.3)[0] == small
    monkeypatch.setattr(Index, "column", None)
    assert launches(read, val_share=0.3)[0] == small


def test_speech_reuses_its_index(asr, tmp_path, launches):
    def read(cfg, run):
        corpus = index_corpus(cfg, cfg.data, None)
        return corpus.fingerprint(), list(corpus.samples), corpus.characters, corpus.left_out

    shutil.copytree(asr.photos, tmp_path / "data")
    (tmp_path / "data/train/0.wav").write_text("broken")
    (first, built), (again, rebuilt) = launches(read), launches(read)
    assert built and not rebuilt and first == again and len(first[3]) == 1
    shutil.copy(tmp_path / "data/train/1.wav", tmp_path / "data/train/0.wav")
    assert not launches(read)[0][3]


OWN_COPIES = """
import os, sys
import train_moe
from common.errors import exit_on_error
with exit_on_error():
    train_moe.main([flag.replace("RANK", os.environ["RANK"]) for flag in sys.argv[1:]])
"""


def test_ranks_may_have_their_own_copies_if_those_are_equal(moe, tmp_path):
    (script := tmp_path / "own_copies.py").write_text(OWN_COPIES)
    shutil.copytree(make_photos(tmp_path / "copy0/train", 8), tmp_path / "copy1/train")
    flags, env = ["--data", tmp_path / "copyRANK", "--max_steps", 2], {"PYTHONPATH": str(moe.script.parent)}
    fork(moe.flags(tmp_path / "own", *flags), 2, script=script, env=env)
    fork(moe.flags(tmp_path / "shared", *flags, "--data", tmp_path / "copy0"), 2, script=script, env=env)
    assert_same_weights(tmp_path / "own", tmp_path / "shared")
    (tmp_path / "copy1/train/red/3.jpg").write_text("another file")
    output = fork(moe.flags(tmp_path / "unequal", *flags), 2, status=2, script=script, env=env)
    assert "process 0 and process 1 see different data" in output and "changed train/red/3.jpg" in output


def in_blocks(rng):
    stores = [Files(str(number)) for number in range(rng.randint(2, 12))]
    samples = [Sample("", store) for store in stores for _ in range(rng.randint(1, 25))]
    if rng.random() < 0.3:  # a script may have mixed its list
        rng.shuffle(samples)
    return samples


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("bucketed", [False, True])
def test_an_order_in_windows(seed, bucketed):
    rng = random.Random(seed)
    samples, width, size = in_blocks(rng), rng.randint(1, 4), 2
    seconds = np.array([rng.uniform(1, 3) for _ in samples])

    def order():
        made = Bucketed(samples, Buckets(seconds, 6, 4, seed)) if bucketed else Shuffled(samples)
        made.use_windows(Windows(blocks_of(Index.of(samples)), width, seed))
        return made

    def batches(steps, ranks=1):
        jobs = [list(order().jobs(Layout(size, seed, rank, ranks, 1), steps)) for rank in range(ranks)]
        return [sorted(pair for job in parts for pair in job if pair[0] >= 0) for parts in zip(*jobs, strict=True)]

    one, layout = order(), Layout(size, seed, 0, 1, 1)
    epoch = one.steps_per_epoch(layout)
    whole = batches(range(3 * epoch))
    start = rng.randrange(3 * epoch)
    assert batches(range(start, 3 * epoch), ranks=2) == whole[start:]
    for first in range(0, 3 * epoch, epoch):
        counts = Counter(index for batch in whole[first : first + epoch] for index, _ in batch)
        assert set(counts.values()) == {1} and len(counts) == len(samples) - (0 if bucketed else len(samples) % size)
    for step, batch in enumerate(whole):
        window = one.window_at(layout, step, 0)
        near = [one.windows.blocks.stores[n] for each in (window, window + 1) for n in one.blocks_of(each)]
        assert len(near) <= 2 * width and all(samples[index].store in near for index, _ in batch)


def test_the_usual_order_is_numpys_permutation():
    from common.orders import derive_seed

    jobs = Shuffled(range(1000)).jobs(Layout(100, 7, 0, 1, 1), range(10, 20))
    expected = np.random.RandomState(derive_seed(7, "order", 1)).permutation(1000)
    assert [index for job in jobs for index, _ in job] == expected.tolist()
