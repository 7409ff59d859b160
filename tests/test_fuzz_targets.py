"""Run the first inputs of each target of benchmarks/fuzz.py."""

import random
from contextlib import suppress

import pytest
from fuzz_targets import TARGETS, is_confined

import steelyard as sy


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_inputs_give_result_or_input_error(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    accepted_count = 0
    for seed in range(25):
        _description, execute = TARGETS[target](random.Random(seed))
        with suppress(sy.InputError):
            execute()
            accepted_count += 1
    assert accepted_count > 0


@pytest.mark.parametrize("path", ["../a.csv", "/a.csv", "~/a.csv", "A = /a.csv", "-"])
def test_task_with_external_path_is_not_confined(path):
    assert is_confined('data = "a.csv"\nmodel = "y ~ x/2"')
    assert not is_confined(f'candidates = ["{path}"]')
