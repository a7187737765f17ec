name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('fiftyone_dualmem/models/encoders/__init__.py') }}
      - run: .ci/run

  # Untested: this job has not run yet.
  laptops:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      DUALMEM_DEVICE: cpu
      FIFTYONE_DO_NOT_TRACK: "true"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install --editable ".[dev]"
      - run: dualmem doctor --install-mongodb
      - run: dualmem install-plugin
      - run: dualmem doctor
      - run: dualmem demo
      - run: pytest tests/io/test_directory_writing.py tests/models/test_devices.py tests/annotation/test_handoff.py tests/filtering/test_filter_steps.py
