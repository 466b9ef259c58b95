import json
import sys
from pathlib import Path

import pytest
from commands import ROOT, mpirun, run

SCENARIO = [sys.executable, ROOT / "scenarios" / "recorded.py"]
RECORDING = ROOT / "scenarios" / "recorded" / "sparse_allreduce.jsonl"
CASES = {case["name"]: case for case in map(json.loads, RECORDING.read_text().splitlines())}


def run_on(*cases):
    Path("sparse_allreduce.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    return run([*SCENARIO, "."])


@pytest.mark.real_mpi
@pytest.mark.parametrize("ranks", [None, 5])
def test_every_recorded_gloo_case_matches(ranks):
    done = run([*(mpirun(ranks) if ranks else []), *SCENARIO])
    assert (done.returncode, done.stdout.count("51 cases, 51 passed, 0 failed")) == (0, 1)
    assert done.stdout.count(": 51 matched") == 5


def test_each_kind_of_mismatch_fails_on_both_sides():
    good, refused = CASES["family_sparse1_dense0_inputs1"], CASES["op_max"]
    results = {"values": [4.0, 3.0, 2.0, 1.5], "indices": [[0, 1, 3, 2]], "dtype": "float64"}
    done = run_on(
        {
            **good,
            "name": "two_ranks",
            "inputs": good["inputs"][:1] * 2,
            "result": {**good["inputs"][0][0], "values": [2.0]},
        },
        *({**good, "name": k, "result": {**good["result"], k: v}} for k, v in results.items()),
        {**refused, "name": "accepted", "op": "sum"},
        {**good, "name": "refused", "op": "max"},
        {**refused, "name": "phrase", "error": CASES["empty_list"]["error"]},
    )
    assert (done.returncode, "7 cases, 1 passed, 6 failed" in done.stdout) == (1, True)
    assert done.stdout.count(": 1 matched") == 5


def test_bad_input_is_one_line_and_exit_2():
    for done, cause in [(run([*SCENARIO, "."]), "known files"), (run_on({}), "line 1: it lacks")]:
        (line,) = done.stderr.splitlines()
        assert (done.returncode, cause in line) == (2, True)
