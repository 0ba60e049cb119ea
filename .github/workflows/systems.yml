# That the package installs, trains and serves on each system. The whole suite is .ci/run, on Linux.
name: systems
on: [push, pull_request]
permissions:
  contents: read
jobs:
  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
          activate-environment: true
      - run: uv pip install --torch-backend cpu --constraint constraints.txt --editable ".[dev]"
      - run: drillyard doctor
      - run: python -m pytest -m "not slow" tests/engine tests/training tests/rollout tests/pipeline tests/interop
