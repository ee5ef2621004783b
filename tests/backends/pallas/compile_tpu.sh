#!/usr/bin/env bash
# Compiles every Pallas TPU kernel for a v5e and a v6e, with neither attached. It installs nothing.
# $1 is a Python that has JAX, libtpu and pytest.
set -euo pipefail
python=$1

"$python" - <<'PYTHON'
import importlib.util, sys
if missing := [name for name in ("jax", "libtpu", "pytest") if not importlib.util.find_spec(name)]:
    sys.exit(f"make compile-tpu needs a PYTHON with JAX, libtpu and pytest; {sys.executable} lacks {', '.join(missing)}")
PYTHON

# libtpu calls a cloud metadata address unless it is told everything, so it never gets a network either.
offline=(unshare --net)
[ "$(id -u)" = 0 ] || offline+=(--map-root-user)
"${offline[@]}" env JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
  TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 JAXOPS_TEST_OFFLINE=1 \
  "$python" -m pytest -q --noconftest -m accelerator tests/backends/pallas/test_compile_tpu.py
