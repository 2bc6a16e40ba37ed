import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_plugin.history import FileHistory
from tb_plugin.reader import Run, find_runs, read_log, read_run
from tb_plugin.records import Record
from tb_plugin.writer import RecordWriter
from tests.tb_plugin import samples

RECORDS = samples.healthy(5, layers=("a",))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The bytes of a log, and the offset at which each record ends."""
    log_dir, ends = tmp_path_factory.mktemp("stored"), []
    writer = RecordWriter(log_dir)
    for record in RECORDS:
        writer.write(record)
        ends.append(samples.event_file(log_dir).stat().st_size)
    writer.close()
    return samples.event_file(log_dir).read_bytes(), ends


def read_bytes(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "convergence").mkdir()
        Path(folder, "convergence", "events.out.tfevents.1").write_bytes(content)
        return read_run(folder)


def test_no_log_is_an_empty_run(tmp_path):
    assert read_run(tmp_path / "absent") == Run([], 0, 0)
    RecordWriter(tmp_path).close()
    assert read_run(tmp_path) == Run([], 0, 0)


def test_a_history_spans_files_and_keeps_records_that_share_a_step(tmp_path):
    records = [Record(step // 2, phase=step) for step in range(12)]
    for record in records:
        samples.write(tmp_path, [record], read_run(tmp_path).next_index)
    assert read_run(tmp_path) == Run(records, 0, 12)


def test_a_restart_from_an_earlier_step_replaces_what_came_after_it(tmp_path):
    samples.write(tmp_path, RECORDS)
    resumed = samples.write(tmp_path, [Record(20, loss=9.0), Record(25)], first_index=5)
    assert read_run(tmp_path) == Run([*RECORDS[:3], *resumed], 0, 7)


def test_nested_runs_are_separate(tmp_path):
    for step, folder in enumerate(["", "run-2", "sweep/a b/convergence"]):
        samples.write(tmp_path / folder, [Record(step)])
    RecordWriter(tmp_path / "unstarted").close()
    assert read_log(tmp_path) == [Record(0)]
    found = {name: [entry.head.step for entry in history.entries] for name, history in find_runs(tmp_path).items()}
    assert found == {".": [0], "run-2": [1], "sweep/a b/convergence": [2]}
    assert list(find_runs(tmp_path / "run-2" / "convergence")) == ["."]


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b'{"version":2,"whatever":[]}', "newer_format"),
        (b"\xff not JSON", "corrupt"),
        (b"x" * (9 << 20), "oversized"),
    ],
    ids=["newer", "corrupt", "oversized"],
)
def test_an_unreadable_record_is_counted_and_the_rest_is_read(tmp_path, payload, reason):
    writer = RecordWriter(tmp_path)
    writer.close()
    samples.append_payload(tmp_path, 0, payload)
    samples.write(tmp_path, RECORDS, first_index=1)
    assert read_run(tmp_path) == Run(RECORDS, 1, 6)
    assert find_runs(tmp_path)["."].faults == {reason: 1}


@settings(max_examples=100)
@given(st.data())
def test_a_file_cut_anywhere_gives_the_records_before_the_cut(stored, data):
    content, ends = stored
    cut = data.draw(st.integers(0, len(content)))
    run = read_bytes(content[:cut])
    assert run.records == RECORDS[: sum(end <= cut for end in ends)]
    assert run.skipped <= 1
    if any(end - 500 < cut < end for end in ends):
        assert run.skipped == 1


@settings(max_examples=300)
@given(st.data())
def test_a_changed_byte_costs_at_most_one_counted_record_and_never_a_wrong_value(stored, data):
    content, _ = stored
    place, mask = data.draw(st.integers(0, len(content) - 1)), data.draw(st.integers(1, 255))
    run = read_bytes(content[:place] + bytes([content[place] ^ mask]) + content[place + 1 :])
    assert run.records == [record for record in RECORDS if record in run.records]
    assert len(RECORDS) - len(run.records) <= run.skipped <= 1


@given(st.binary(min_size=1, max_size=200))
def test_reading_goes_on_after_foreign_bytes(stored, junk):
    content, ends = stored
    assert read_bytes(content[: ends[1]] + junk + content[ends[1] :]) == Run(RECORDS, 1, 5)


@given(st.lists(st.integers(1, 3000), max_size=6))
def test_following_a_file_as_it_grows_equals_reading_it_whole(stored, sizes):
    content, _ = stored
    with tempfile.TemporaryDirectory() as folder, Path(folder, "events.out.tfevents.1").open("wb", buffering=0) as file:
        history = FileHistory(folder)
        generation = history.generation
        for size in [*sizes, len(content)]:
            file.write(content[file.tell() : file.tell() + size])
            history.update()
        assert [entry.head.loss for entry in history.entries] == [record.loss for record in RECORDS]
        assert (history.faults.total(), history.generation) == (0, generation)


def test_a_log_that_is_deleted_and_written_again_starts_afresh(tmp_path):
    samples.write(tmp_path, RECORDS)
    history = FileHistory(str(tmp_path / "convergence"))
    history.update()
    before = history.revision(), history.generation
    samples.event_file(tmp_path).unlink()
    samples.write(tmp_path, [Record(70)])
    history.update()
    assert [entry.head for entry in history.entries] == [Record(70)]
    assert history.revision() != before[0] and history.generation != before[1]
