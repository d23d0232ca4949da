"""The test harness that runs many cases on one set of ranks."""

import pytest

from tests.support import harness


def get_rank(world):
    return world.rank


def fail_on_last_rank(world, message):
    if world.rank == world.size - 1:
        raise ValueError(message)
    world.barrier()


def test_a_failed_case_reports_its_own_error_and_later_cases_still_run():
    cases = {
        "first": (fail_on_last_rank, "first cause"),
        "passing": (get_rank,),
        "second": (fail_on_last_rank, "second cause"),
    }
    results = harness.run_on_ranks(2, cases)
    assert results["passing"] == [0, 1]
    for name in ("first", "second"):
        with pytest.raises(AssertionError, match=f"{name} cause"):
            results[name]
    assert "first cause" not in results.errors["second"]
