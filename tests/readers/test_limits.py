"""Input past a stated limit is refused in one short line, quickly and in little memory."""

import gc
import json
import os
import resource
import signal
import struct
import time
import zipfile
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import folder, splits, tar, utterances, zipped
from PIL import Image

from common.config import RunConfig, parse
from common.errors import Unreadable, UsageError
from readers.images import picture_file
from readers.samples import Files
from readers.sound import decode_sound
from readers.sources import read_source
from readers.splits import index_splits
from recipes.finetune.class_file import read_class_file
from recipes.finetune.legend import Legend
from recipes.hub import check_model_names

SPARE_MEMORY, CPU_SECONDS = 150 << 20, 5


def refusal(action):
    """The message of the error that `action` raises in a process that has a cap on its memory and its time."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        gc.freeze()  # freeing what earlier tests have left could wait for threads that a fork does not have
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)  # a child that only waits never reaches its cap on CPU time
        message = "no error"
        try:
            cap, held = psutil.Process().memory_info().vms + SPARE_MEMORY, []
            resource.setrlimit(resource.RLIMIT_AS, (cap - SPARE_MEMORY, cap))
            with suppress(MemoryError):  # what earlier tests have freed is still mapped, and would be spare too
                while True:
                    held.append(np.empty(8 << 20, np.uint8))
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
            resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + CPU_SECONDS,) * 2)
            action()
        except (UsageError, Unreadable, ValueError) as error:
            message = str(error)
        except BaseException as error:
            message = f"unexpected {type(error).__name__}"
        finally:
            os.write(writer, message[:5000].encode())
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        message = pipe.read()
    assert os.waitpid(child, 0)[1] == 0 and len(message) < 450 and "\n" not in message
    return message


def test_the_cap_is_real():
    assert refusal(lambda: bytearray(2 * SPARE_MEMORY)) == "unexpected MemoryError"


BOMB = ", ".join(f"&a{i} [{','.join([f'*a{i - 1}' if i else 'x'] * 9)}]" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("freeze: " + "[" * 20_000, "nested"),
        (f"? [{BOMB}]\n: 1", "nested"),
        (f"freeze: [{BOMB}]", "nested"),
        ("freeze: &a [*a]", "nested"),
        (f"data: &a {'x' * 30_000}\nfreeze: [{'*a,' * 9000}]", "expands past the limit"),
        ("lr: " + "9x" * 20_000, "must be a number"),
        ("x" * 900 + ": 1", "unknown setting"),
        ("# " + "x" * 100_000, "larger than the limit"),
    ],
    ids=range(8),
)
def test_settings(tmp_path, text, message):
    folder(tmp_path, {"x.yaml": text})
    assert message in refusal(lambda: parse(RunConfig, ["--config", str(tmp_path / "x.yaml")]))


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl", "wav.scp", "x.list", "x.yaml"])
def test_a_line_of_300_mb(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.write(b"x" * (1 << 20))
        file.truncate(300 << 20)  # the rest takes no room on the disk
    if name == "x.yaml":
        assert "than the limit" in refusal(lambda: parse(RunConfig, ["--config", str(tmp_path / name)]))
    else:
        assert "than the limit" in refusal(lambda: utterances(tmp_path / name))


def test_nested_json(tmp_path):
    folder(tmp_path, {"x.jsonl": '{"file": ' + "[" * 100_000, "model/config.json": "[" * 100_000})
    assert "line 1: not a JSON object" in refusal(lambda: splits(tmp_path / "x.jsonl"))
    assert "no readable config.json" in refusal(lambda: check_model_names(str(tmp_path / "model")))


def test_a_sidecar_that_unpacks_to_any_size_is_not_opened(tmp_path, capsys):
    members = {"0.jpg": "a", "1.jpg": "b", "0.json": bytes(5 << 20)}
    for source in tar(tmp_path / "x.tar", members), zipped(tmp_path / "x.zip", members):
        assert splits(source).files == 2 and "larger than the limit of 4 MB" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row",
    [{"split": "x" * 99_000}, {"label": ["x" * 99_000]}, {"mos": "x" * 99_000}, {"file": "x" * 99_000}, {"file": None}],
    ids=range(5),
)
def test_an_error_quotes_little(tmp_path, row):
    cells = {"x" * 999 + str(i): 1 for i in range(20)} | {"file": "a.jpg"} | row
    folder(tmp_path, {"x.jsonl": json.dumps({name: cell for name, cell in cells.items() if cell})})
    with pytest.raises(UsageError) as error:
        index_splits(RunConfig(data=str(tmp_path / "x.jsonl")), [".jpg"], list, rating_column="mos")
    assert "x" * 120 not in str(error.value) and len(str(error.value)) < 600


def test_a_recording_of_seven_hours(tmp_path):
    size = 7 * 3600 * 16_000 * 2
    with (tmp_path / "long.wav").open("wb") as file:
        form = struct.pack("<IHHIIHH", 16, 1, 1, 16_000, 32_000, 2, 16)
        file.write(b"RIFF" + struct.pack("<I", size + 36) + b"WAVEfmt " + form + b"data" + struct.pack("<I", size))
        file.truncate(size + 44)
    with (tmp_path / "long.wav").open("rb") as file:
        assert refusal(lambda: decode_sound(file, 16_000, 6 * 3600)) == "longer than the limit of 21600 s"
        assert len(decode_sound(file, 16_000, 6 * 3600, span=(25_000, 25_002))) == 32_000
        os.truncate(tmp_path / "long.wav", 44 + 2 * 48_000)  # its header still says seven hours
        assert len(decode_sound(file, 16_000, 6 * 3600)) == 48_000


@pytest.mark.parametrize("column", ["image", "label"])
def test_a_parquet_cell_of_200_mb(tmp_path, column):
    cells = {"image": [b"a"] * 20, "label": ["x"] * 20}
    cells[column][3] *= 200 << 20
    pq.write_table(pa.table(cells), tmp_path / "x.parquet", write_statistics=False)
    del cells
    assert f"'{column}' has a cell larger than the limit of 128 MB" in refusal(lambda: splits(tmp_path / "x.parquet"))


def test_a_zip_member_of_1_gb(tmp_path):
    path = tmp_path / "x.zip"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.jpg", "w") as file,
    ):
        for _ in range(1024):
            file.write(bytes(1 << 20))

    def read():
        with picture_file(read_source(str(path), [".jpg"])[0]):
            pass

    assert "more than the limit of 100 times" in refusal(read)


def test_a_mask_of_another_size_is_not_decoded(tmp_path):
    Image.new("1", (12_000, 12_000)).save(tmp_path / "mask.png")
    legend = Legend(["a", "b"], "number", [0, 1], [], [])
    mask = Files(str(tmp_path)).sample("mask.png")
    assert "the mask is 12000x12000, but its picture is 60x40" in refusal(lambda: legend.read(mask, (60, 40)))


def test_huge_subtitles_and_class_files(tmp_path):
    cue = "1\n00:00:01,000 --> 00:00:02,000\n"
    for text in ("word " * 10_000_000, ("word " * 2_000 + "\n") * 5_000):
        folder(tmp_path, {"a.wav": "sound", "a.srt": cue + text})
        assert "than the limit" in refusal(lambda: utterances(tmp_path))
        assert "limit of" in refusal(lambda: read_class_file(tmp_path / "a.srt", None))
