"""A run's per-layer measures as layer-by-step tables, thinned to a number of columns that a screen can show."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tb_plugin import codec, log_format
from tb_plugin.history import History
from tb_plugin.records import LayerRecord
from tb_plugin.series import strict

MEASURES = codec.float_fields(LayerRecord)
MAX_COLUMNS = 512


class _Column(NamedTuple):
    step: int
    names: tuple[str, ...]
    values: np.ndarray


class HeatMaps:
    """The columns of some measures of one history. `update` parses only the records that are new."""

    def __init__(self, history: History, measures: Iterable[str] = MEASURES):
        self._history = history
        self._columns: dict[str, list[_Column]] = {measure: [] for measure in measures}
        self._generation = history.generation
        self._seen = 0
        # One tuple for each distinct list of layers, so that a column costs only its numbers.
        self._layer_lists: dict[tuple[str, ...], tuple[str, ...]] = {}

    def update(self) -> None:
        if self._generation != self._history.generation:
            self._columns = {measure: [] for measure in self._columns}
            self._generation, self._seen = self._history.generation, 0
        for entry in self._history.entries[self._seen :]:
            # Checksums were tested on arrival. What fails here has a shape that we never write, and leaves a gap.
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                if "layers" in entry.parts:
                    self._add(entry.head.step, *log_format.decode_layer_columns(entry.load().get("layers", b"")))
            self._seen += 1

    def table(self, measure: str, layout: str = "", have: int = 0, max_columns: int = MAX_COLUMNS) -> dict[str, Any]:
        """The table of a measure. A page that holds `have` records in the same `layout` gets only the changed columns.

        A column covers `width` records, a power of two, so that a growing run seldom moves the old ones.
        """
        columns = self._columns[measure]
        names = _in_model_order(dict.fromkeys(column.names for column in columns))
        width = 1 << (max(len(columns) - 1, 0) // max_columns).bit_length()
        new_layout = f"{self._generation}-{width}-{zlib.crc32(ascii(names).encode()):x}"
        start = have // width if layout == new_layout and have <= len(columns) else 0
        rows = {name: row for row, name in enumerate(names)}
        places = {each: [rows[name] for name in each] for each in {column.names for column in columns}}
        firsts = range(start * width, len(columns), width)

        def block(first: int, last: int) -> np.ma.MaskedArray:
            chosen = columns[max(first, 0) : last]
            values, missing = np.zeros((len(chosen), len(names))), np.ones((len(chosen), len(names)), bool)
            for index, column in enumerate(chosen):
                values[index, places[column.names]], missing[index, places[column.names]] = column.values, False
            return np.ma.MaskedArray(values, missing)

        def cells(first: int) -> list[Any]:
            inside = block(first, first + width)
            return strict((inside[0] if width == 1 else extremes(inside, block(first - 2, first + width + 2))).tolist())

        return {
            "layout": new_layout,
            "have": len(columns),
            "start": start,
            "width": width,
            "names": names if start == 0 else None,
            "steps": [[columns[first].step, columns[min(first + width, len(columns)) - 1].step] for first in firsts],
            "values": [cells(first) for first in firsts],
        }

    def _add(self, step: int, names: list[str], measured: dict[str, list[Any]]) -> None:
        for measure in self._columns.keys() & measured.keys():
            values, layers = measured[measure], tuple(names)
            if None in values:
                layers = tuple(name for name, value in zip(names, values, strict=True) if value is not None)
                values = [value for value in values if value is not None]
            numbers = np.array(values, dtype=np.float64).reshape(len(layers))
            self._columns[measure].append(_Column(step, self._layer_lists.setdefault(layers, layers), numbers))


def extremes(block: np.ma.MaskedArray, surroundings: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """For each layer, the value in `block` that is the most unlike its surroundings: thinning keeps spikes and dips."""

    def magnitudes(values: np.ma.MaskedArray) -> np.ndarray:
        logs = np.log(np.abs(values.data) + np.finfo(np.float64).tiny)
        return np.where(np.ma.getmaskarray(values) | ~np.isfinite(logs), np.nan, logs)

    around = np.sort(magnitudes(surroundings), axis=0)
    layers = np.arange(block.shape[1])
    typical = around[np.maximum(np.isfinite(around).sum(axis=0) - 1, 0) // 2, layers]
    distance = np.nan_to_num(np.abs(magnitudes(block) - typical), nan=np.inf)
    return block[np.where(np.ma.getmaskarray(block), -1.0, distance).argmax(axis=0), layers]


def _in_model_order(layer_lists: Iterable[tuple[str, ...]]) -> list[str]:
    """Merges lists that each follow the model's order, as when fine-tuning unfreezes earlier layers."""
    merged: list[str] = []
    for names in layer_lists:
        known = set(merged)
        position = len(merged)
        for name in reversed(names):
            if name in known:
                position = merged.index(name)
            else:
                merged.insert(position, name)
    return merged
