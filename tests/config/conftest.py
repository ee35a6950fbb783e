import os

if os.environ.get("ARBORMCP_NODE_TESTS") != "1":
    collect_ignore_glob = ["test_node_*.py"]
