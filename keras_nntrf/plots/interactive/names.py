"""The placement of class names on the map, where they cover neither a row nor each other.

The places are found for the smallest map that a screen will show. On a larger one the rows move
apart while the names keep their size, so those stay clear.
"""

from typing import Any

import numpy as np
import scipy.ndimage

from keras_nntrf.plots.interactive.hover import literal

SMALLEST_MAP = 320, 480  # its width and height. All sizes are in pixels
_FONT_SIZE, _LETTER_WIDTH, _LINE_HEIGHT = 10, 7, 14
_ROW_SIZE = 10
_FARTHEST = 80  # a name with no room this near its class is only in the legend


def annotations(
    points: np.ndarray, ranges: np.ndarray, centers: dict[int, np.ndarray], tags: dict[int, str]
) -> list[dict[str, Any]]:
    """Place the class names as Plotly annotations. `ranges` is `[[x0, y0], [x1, y1]]`."""
    per_pixel = (ranges[1] - ranges[0]) / SMALLEST_MAP
    is_taken = np.zeros(SMALLEST_MAP, bool)
    is_taken[tuple(((points - ranges[0]) / per_pixel).astype(int).T)] = True
    is_taken = scipy.ndimage.maximum_filter(is_taken, _ROW_SIZE + 1)
    pixels, found = np.indices(is_taken.shape), []
    for code in [code for code in tags if code in centers]:
        # Letters outside the Latin script can be twice as wide.
        length = sum(1 if letter.isascii() else 2 for letter in tags[code])
        size = np.array([_LETTER_WIDTH * length + 3, _LINE_HEIGHT]) | 1
        is_blocked = scipy.ndimage.maximum_filter(is_taken, size, mode="constant", cval=True)
        center = (centers[code] - ranges[0]) / per_pixel
        distances = np.where(is_blocked, np.inf, np.hypot(*(pixels - center[:, None, None])))
        if distances.min() > _FARTHEST:
            continue
        spot = np.array(np.unravel_index(distances.argmin(), distances.shape))
        is_taken[tuple(map(slice, spot - size // 2, spot + size // 2 + 1))] = True
        found.append(_annotation(tags[code], centers[code], ranges[0] + (spot + 0.5) * per_pixel))
    return found


def _annotation(text: str, center: np.ndarray, place: np.ndarray) -> dict[str, Any]:
    """Return a Plotly annotation at `place`, with a thin line to its class's `center`."""
    return {
        "text": literal(text),
        "x": center[0],
        "y": center[1],
        "ax": place[0],
        "ay": place[1],
        "axref": "x",
        "ayref": "y",
        "font": {"size": _FONT_SIZE},
        "borderpad": 0,
        "arrowhead": 0,
        "arrowwidth": 0.5,
        "arrowcolor": "rgba(0,0,0,0.45)",
    }
