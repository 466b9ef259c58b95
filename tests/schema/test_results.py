import json

import pytest

import shardcheck as sc
from shardcheck.schema.results import append_record, read_records, start_results

RECORD = sc.Record("all_reduce", "builtin", "sim", "host", "pass", cases=3, ratios=(1, 2))


def test_a_last_line_cut_anywhere_is_left_out_with_a_warning(tmp_path):
    line = RECORD.to_json()
    for length in range(1, len(line)):
        (tmp_path / "results.jsonl").write_text(f"{line}\n{line[:length]}")
        warnings = []
        assert read_records(tmp_path, warnings.append) == [RECORD]
        assert len(warnings) == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"format": 1, "op', "not valid JSON"),
        (json.dumps({**RECORD.to_dict(), "status": "fine"}), "unknown status"),
        (json.dumps({**RECORD.to_dict(), "cases": "3"}), "must be an integer"),
        (json.dumps({**RECORD.to_dict(), "format": 2}), "newer"),
    ],
)
def test_a_bad_line_elsewhere_is_named(tmp_path, line, cause):
    (tmp_path / "results.jsonl").write_text(f"{line}\n{RECORD.to_json()}\n")
    with pytest.raises(sc.InputError, match=f"line 1: .*{cause}"):
        read_records(tmp_path, pytest.fail)


def test_unknown_fields_are_kept():
    document = {**RECORD.to_dict(), "added_later": [1]}
    assert sc.Record.from_dict(document).to_dict() == document


def test_a_new_run_keeps_the_one_before(tmp_path):
    append_record(tmp_path, RECORD)
    start_results(tmp_path)
    assert read_records(tmp_path, pytest.fail) == []
    assert (tmp_path / "results.previous.jsonl").read_text() == RECORD.to_json() + "\n"
