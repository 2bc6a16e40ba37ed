import dataclasses

import numpy as np

from tb_plugin.records import LayerRecord, Record, Spectrum


def nans():
    return Record(
        1, loss=float("nan"), layers={"a": LayerRecord(np.float32("nan"))}, spectrum=Spectrum((float("nan"),))
    )


def test_nan_equals_nan_at_any_depth():
    assert nans() == nans()
    assert len({nans(), nans()}) == 1


def test_nan_differs_from_every_other_value():
    for other in (None, 0.0, float("inf")):
        assert nans() != dataclasses.replace(nans(), loss=other)
    assert nans() != dataclasses.replace(nans(), layers={"b": LayerRecord(float("nan"))})
