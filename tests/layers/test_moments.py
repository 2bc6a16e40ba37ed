import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_gd7.layers.moments import Moments


@given(st.integers(0, 1000), st.lists(st.integers(0, 50), max_size=6), st.sampled_from([0, 3e5, -1e9]), st.booleans())
def test_any_split_into_batches_gives_numpy_moments(seed, cuts, offset, masked):
    random = np.random.default_rng(seed)
    values = offset + random.normal(size=(50, 3))
    kept = random.random((50, 3)) < (0.5 if masked else 1)
    values[~kept] = np.nan
    moments = Moments()
    for rows in np.split(np.arange(50), sorted(cuts)):
        moments.add(values[rows], kept[rows] if masked else None)
    np.testing.assert_allclose(moments.mean, offset + np.nanmean(values - offset, 0), rtol=1e-15, atol=1e-14)
    np.testing.assert_allclose(moments.variance, np.nanvar(values - offset, 0), rtol=1e-12)
