"""Each method must keep giving the numbers that a reference implementation gave.

A file in ``references/`` names the reference's commit, and holds its logits after each task and its
loss at each step. ``docs/fidelity.md`` says where a reference was aligned with our departures.
LwF, EWC and OCM have no losses there, because ours report other values for the same gradients.
"""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from reference_cases import CASES, run

REFERENCES = Path(__file__).with_name("references")


@pytest.mark.parametrize("name", CASES)
def test_a_short_run_gives_the_numbers_of_the_reference(name):
    expected = json.loads((REFERENCES / f"{name}.json").read_text())
    ours = run(CASES[name])
    if "losses" in expected:  # Avalanche adds up a step's loss in float32.
        assert_allclose(ours["losses"], expected["losses"], rtol=1e-6, atol=1e-6)
    tolerance = 1e-4 if name == "bic" else 1e-6  # Two iterative solvers fit BiC's correction.
    for task, logits in enumerate(zip(ours["logits"], expected["logits"], strict=True)):
        assert_allclose(*logits, rtol=tolerance, atol=tolerance, err_msg=f"After task {task}")
