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
      - name: The README's CPU-only install
        if: runner.os == 'Linux'
        run: |
          uv venv --python 3.11
          uv pip install --torch-backend cpu --constraint constraints.txt --editable ".[dev]"
          echo UV_NO_SYNC=1 >> "$GITHUB_ENV"
      - run: uv run drillyard doctor
      - run: uv run --extra dev pytest -m "not slow" tests/engine tests/training tests/rollout tests/pipeline tests/interop
