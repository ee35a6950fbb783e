"""What the official suite and the official clients are expected to show."""

import re
from pathlib import Path

HERE = Path(__file__).parent
SUITE = HERE / "node_modules" / "@modelcontextprotocol" / "conformance"

TASKS = {
    "tasks-capability-negotiation",
    "tasks-dispatch-and-envelope",
    "tasks-lifecycle",
    "tasks-mrtr-composition",
    "tasks-mrtr-input",
    "tasks-request-headers",
    "tasks-request-state-removal",
    "tasks-required-task-error",
    "tasks-wire-fields",
}
HEADERS = {"http-header-validation", "http-custom-header-server-validation"}

# The confirm-before-delete tool, and what each client gets of it.
SERVER = HERE / "confirm_server.py"
ASKED = ["Delete b.txt?", "Delete a.txt?"]
RESULTS = [[True, "The user declined."], [False, "trash: a.txt (old). Left: b.txt"]]


def scored_scenarios(revision):
    requirements = (SUITE / "requirements" / f"{revision}.yaml").read_text("utf-8")
    return set(
        re.search(r"^server:\n((?:  - .+\n)+)", requirements, re.M)[1]
        .replace("  - ", "")
        .split()
    )
