"""These tests need a running Keycloak, and so run only under `.ci/keycloak`."""

import os

collect_ignore_glob = [] if os.environ.get("ARBORMCP_KEYCLOAK") else ["test_*.py"]
