"""Media within the cells of a table: a file's bytes, or decoded sound."""

import struct
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_WAV_HEADER = 44


def _holds_waves(kind: Any) -> bool:
    """For a column that holds media."""
    return pa.types.is_nested(kind) and not (pa.types.is_struct(kind) and "bytes" in kind.names)


def cell_sizes(cells: Any) -> list[int | None]:
    if pa.types.is_struct(cells.type):
        cells = pc.struct_field(cells, "bytes" if "bytes" in cells.type.names else "array")
    return (pc.list_value_length if pa.types.is_nested(cells.type) else pc.binary_length)(cells).to_pylist()


def cell_room(cells: Any) -> list[int]:
    """At least the length of each one's `cell_bytes`."""
    if not _holds_waves(cells.type):
        return [size or 0 for size in cell_sizes(cells)]
    values, rows = pc.struct_field(cells, "array") if pa.types.is_struct(cells.type) else cells, np.arange(len(cells))
    while pa.types.is_nested(values.type):
        values, rows = pc.list_flatten(values), rows[pc.list_parent_indices(values).to_numpy()]
    return (_WAV_HEADER + 4 * np.bincount(rows, minlength=len(cells))).tolist()


def cell_bytes(table: Any, column: str, row: int) -> bytes:
    """Decoded sound is served as a WAV file. A cell that makes no sense is empty."""
    cell = table.column(column)[row]
    if not cell.is_valid:
        return b""
    if not _holds_waves(cell.type):
        return (cell["bytes"] if pa.types.is_struct(cell.type) else cell).as_py() or b""
    if pa.types.is_struct(cell.type):
        values, rate = cell["array"], cell["sampling_rate"]
    else:
        values, rate = cell, table.column("sampling_rate")[row]
    try:
        flat = values.is_valid and not pa.types.is_nested(values.values.type)
        return _as_wav(values.values.to_numpy(zero_copy_only=False) if flat else values.as_py() or [], rate.as_py())
    except (ValueError, TypeError, struct.error):
        return b""


def _as_wav(values: Any, rate: float) -> bytes:
    wave = np.atleast_2d(np.array(values, "<f4"))
    wave = wave.T if len(wave) < wave.shape[1] else wave  # [time, channels]
    if (peak := np.abs(wave).max(initial=0)) > 2 and np.array_equal(wave, wave.round()):  # integer samples
        wave = wave / np.float32(2**15 if peak <= 2**15 else 2**31)
    frame, size = 4 * wave.shape[1], wave.nbytes
    form = struct.pack("<IHHIIHH", 16, 3, wave.shape[1], int(rate), int(rate) * frame, frame, 32)
    return (
        b"RIFF" + struct.pack("<I", 36 + size) + b"WAVEfmt " + form + b"data" + struct.pack("<I", size) + wave.tobytes()
    )
