# Shows what the next torch will break, before users upgrade to it.
name: torch nightly

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m venv .venv
      - run: .venv/bin/pip install --pre torch --index-url https://download.pytorch.org/whl/nightly/cpu
      - run: make .venv/.has-test
      # Lists the private names that this torch has lost.
      - run: .venv/bin/python -m mylib doctor
      - run: make test
