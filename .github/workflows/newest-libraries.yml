# A release of one of these libraries reaches users with no commit here to test it.
name: Newest libraries

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq redis-server
      - run: pip install -e '.[test]'
      # Apart, so that no upper bound of ours or of a test tool holds them back.
      - run: pip install --upgrade anyio trio hypercorn httpx httpcore aiohttp pydantic
      - run: >-
          pytest -n 3 tests/client tests/core tests/declare tests/http tests/lifecycle
          tests/threads tests/transport tests/release/test_library_releases.py
