#!/usr/bin/env bash
# Runs the verifiers tests against the real library, which pins other versions than ours and so has its own environment.
# Usage: scripts/test_verifiers.sh [pytest arguments], after `make test`. VERIFIERS_TEST_ENV names that environment's folder.
set -euo pipefail
cd "$(dirname "$0")/.."
folder="${VERIFIERS_TEST_ENV:-$PWD/.venv/verifiers}"

export PATH="$PWD/.venv/bin:$PATH" VERIFIERS_PYTHON="$folder/bin/python"  # verifiers looks for uv on the PATH.
uv venv --quiet --no-project --allow-existing --python .venv/bin/python "$folder"
uv pip install --quiet --no-config --compile-bytecode --python "$VERIFIERS_PYTHON" verifiers==0.4.0
exec .venv/bin/python -m pytest tests/interop/verifiers "$@"
