"""HDR video (PQ or HLG, as phones record it) as an ordinary screen shows it. Read as it is, it looks washed out."""

from typing import Any

import numpy as np

_PQ, _HLG, _BT2020 = 16, 18, 9  # ITU-T H.273's codes
_WHITE, _PEAK = 203.0, 1000.0  # cd/m2: paper white, and the usual mastering peak
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def is_hdr(frame: Any) -> bool:
    return frame.color_trc in (_PQ, _HLG)


def to_sdr(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """uint16 [height, width, 3] in the frame's own encoding, to uint8."""
    v = pixels.astype(np.float32) / 65535
    if frame.color_trc == _PQ:
        p = v ** (1 / 78.84375)
        light = 10_000 * (np.maximum(p - 0.8359375, 0) / (18.8515625 - 18.6875 * p)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(v <= 0.5, v * v / 3, (np.exp((v - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = _PEAK * scene**1.2
    x = np.maximum(light @ _TO_BT709.T if frame.color_primaries == _BT2020 else light, 0) / _WHITE
    # Reinhard's curve takes the peak to 1. It acts on the brightest channel, so that hues stay.
    top = x.max(axis=-1, keepdims=True)
    x = x * np.minimum((1 + top * (_WHITE / _PEAK) ** 2) / (1 + top), 1 / np.maximum(top, 1e-6))
    return np.rint(255 * x ** (1 / 2.2)).astype(np.uint8)
