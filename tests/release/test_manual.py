"""The examples in the latest release's manual run on today's code."""

import json

import pytest

from tests.release import rig
from tests.support.manual import follow

EXAMPLES = json.loads((rig.MADE / "examples.json").read_text())

# What docs/upgrading.md tells a reader of that page to change.
UPGRADE_STEPS = {
    "docs/tutorial.md": [("call server.py greet", "call todo/server.py greet")],
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path):
    examples = EXAMPLES[page]
    for old, new in UPGRADE_STEPS.get(page, []):
        examples = examples.replace(old, new)
    follow(examples, tmp_path)
