"""Durable tasks and `once` calls keep their promises while things break."""

import pytest

from tests.support.faults import ALL_FAULTS, WORKER_FAULTS, History, run_trial
from tests.support.fleet import posix_only

pytestmark = [posix_only, pytest.mark.timeout(180)]


@pytest.mark.parametrize(
    ("store", "faults"),
    [("redis", ALL_FAULTS), ("sqlite", WORKER_FAULTS)],
    ids=["redis", "sqlite"],
)
def test_nothing_is_lost_or_done_twice(tmp_path, store, faults):
    tasks = 40 * len(faults)
    history = run_trial(tmp_path, seed=1, tasks=tasks, faults=faults, store=store)
    assert history.violations() == []
    summary = history.summary()
    assert summary["tasks accepted"] == tasks and summary["did not run again"]


def test_without_fencing_a_task_has_two_outcomes(tmp_path):
    env = {"WITHOUT_FENCING": 1}
    history = run_trial(tmp_path, seed=1, tasks=160, faults=["freeze"] * 2, env=env)
    assert any("two outcomes" in violation for violation in history.violations())


def answer(*texts):
    return {"result": {"content": [{"text": text} for text in texts]}}


@pytest.mark.parametrize(
    ("history", "violation"),
    [
        (History(accepted={"t": 1}), "did not end"),
        (
            History(accepted={"t": 1}, outcomes={"t": [("unknown", "Unknown")] * 2}),
            "no run gave",
        ),
        (History(effects=[("pay", 1, "a"), ("pay", 1, "b")]), "took effect twice"),
        (
            History(
                effects=[("pay", 1, "a")],
                replies=[(1, "a", answer("a", "This call did not run again."))],
            ),
            "was told otherwise",
        ),
        (History(replies=[(1, "a", answer("a"))]), "no run gave"),
    ],
)
def test_the_check_finds_each_broken_promise(history, violation):
    (found,) = history.violations()
    assert violation in found
