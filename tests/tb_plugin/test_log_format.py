import dataclasses
import json
import math
import types
import typing
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tb_plugin import log_format
from tb_plugin.reader import read_run
from tb_plugin.records import Finding, Intervention, LayerRecord, Record, Setup, Spectrum, Surface


def values_of(hint):
    """Any value of a type, so that a field added later is covered too."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: values_of(each) for name, each in typing.get_type_hints(hint).items()})
    if origin is types.UnionType:
        return st.one_of(*map(values_of, arguments))
    if origin is tuple and arguments[-1] is Ellipsis:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(values_of(arguments[0]), values_of(arguments[1]), max_size=2)
    return st.text(max_size=6) if hint is str else st.from_type(hint)


def sealed(data, version=1):
    """A payload built from docs/log-format.md alone."""
    text = json.dumps(data)
    return f'{{"version":{version},"crc32":"{zlib.crc32(text.encode()):08x}","data":{text}}}'.encode()


@given(values_of(Record))
def test_any_record_survives_as_strict_json(record):
    payloads = log_format.encode(record)
    for payload in payloads.values():
        json.loads(payload, parse_constant=pytest.fail)
    assert repr(log_format.decode(payloads)) == repr(record)


def test_numpy_scalars_keep_their_values():
    record = Record(np.int64(7), loss=np.float32(0.1), setup=Setup(adaptive=np.True_, batch_size=np.int32(8)))
    back = log_format.decode(log_format.encode(record))
    assert (back.step, back.loss, back.setup.batch_size) == (7, float(np.float32(0.1)), 8)
    assert back.setup.adaptive is True


def test_a_missing_field_takes_its_default_and_an_unknown_one_is_ignored():
    head = sealed({"step": 3, "later": [1], "setup": {"optimizer": "SGD", "later": 2}, "parts": ["layers", "later"]})
    layers = sealed({"names": ["a"], "gradient_norm": [2], "later": [{}]})
    expected = Record(3, setup=Setup(optimizer="SGD"), layers={"a": LayerRecord(gradient_norm=2.0)})
    assert log_format.decode({"record": head, "layers": layers}) == expected


@pytest.mark.parametrize(
    "data",
    [
        [],
        {"parts": []},
        {"step": "3", "parts": []},
        {"step": 3, "loss": "low", "parts": []},
        {"step": 3, "loss": True, "parts": []},
        {"step": 3, "loss": 10**400, "parts": []},
        {"step": 3, "findings": [{"code": "x"}], "parts": []},
        {"step": 3, "notes": {"loss": 1}, "parts": []},
        {"step": 3, "parts": ["layers"]},
    ],
)
def test_a_wrong_shape_is_corrupt(data):
    with pytest.raises(log_format.Unreadable, match="corrupt"):
        log_format.decode({"record": sealed(data)})


def test_a_later_version_is_not_guessed_at():
    with pytest.raises(log_format.Unreadable, match="newer_format"):
        log_format.decode({"record": sealed({"step": 3, "parts": []}, version=2)})


VERSION_1 = [
    Record(0, wall_time=1.7e9),
    Record(
        step=40,
        wall_time=1.7e9 + 1,
        phase=1,
        loss=math.nan,
        training_loss=math.inf,
        validation_loss=0.1,
        inference_loss=0.2,
        gradient_norm=0.3,
        learning_rate=0.01,
        effective_learning_rate=0.4,
        realised_learning_rate=-math.inf,
        relative_update=5e-324,
        sharpness=1 / 3,
        sharpness_residual=0.5,
        sharpness_sampling_error=0.6,
        preconditioned_sharpness=0.7,
        sharpness_limit=380.0,
        stability_ratio=0.8,
        batch_sharpness=0.9,
        batch_sharpness_error=1.1,
        batch_sharpness_band=(20.0, 380.0),
        noise_scale=1.2,
        noise_scale_is_lower_bound=True,
        cost=0.04,
        setup=Setup(
            model="net",
            optimizer="SGD",
            momentum_form="heavy_ball",
            momentum=0.9,
            adaptive=False,
            scheduled=True,
            batch_size=32,
            batch_size_estimated=True,
            rows=1000,
            probe_rows=512,
            probe_partial=True,
            weights=99,
            planned_steps=320,
            steps_per_epoch=32,
            architecture="0a1b",
        ),
        layers={
            "隠れ層": LayerRecord(1.0, 2.0, 3.0, 4.0, 5.0, 0.6, -7.0, 8.0, 0.9, 0.1),
            "head": LayerRecord(math.nan),
        },
        spectrum=Spectrum((9.0, 4.0), (0.1, 0.2), (1.0,), (0.3,), 20.0, 0.5, (1.0, 9.0), (0.75, 0.25), "minimum", 9.0),
        surface=Surface((-1.0, 1.0), (-2.0, 2.0), ((1.0, 2.0), (3.0, math.inf)), 0.5, (0.1, 0.2), (9.0, 4.0)),
        verdict="diverging",
        findings=(Finding("dead_units", "warning", 30, "head", "Most units are inactive.", "Lower the rate."),),
        interventions=(Intervention(35, "rollback", "Went back.", 0.02, 0.01, 30),),
        notes={"noise_scale": "Only a bound."},
    ),
]


def test_a_stored_version_1_log_still_opens():
    """Users' logs must open in every later release: never write this file again."""
    run = read_run(Path(__file__).parent / "version_1")
    assert (run.records, run.skipped, run.next_index) == (VERSION_1, 0, 2)
