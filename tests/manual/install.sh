#!/usr/bin/env bash
# Installs the latest commit by every route, each into a fresh environment, and merges the sample there.
#
#   tests/manual/install.sh FOLDER [STEP...]
#
# The steps are below, and all run by default. Each uses what earlier ones left. It needs Linux on x86-64, micromamba,
# qemu-user, binutils, ccache, and `pip install build uv auditwheel patchelf cmake ninja`. OLDEST and NEWEST name two
# Pythons.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
mkdir -p "$1" && cd "$1" && shift
oldest=${OLDEST:-python3.10} newest=${NEWEST:-python3}
sample=(-m clone/examples/sample/model.gguf --lora clone/examples/sample/adapter)

# Every route builds with one compiler and one set of options, so ccache knows a source file again in each installer's
# temporary folder.
mkdir -p tmp
export TMPDIR=$PWD/tmp UV_CACHE_DIR=$PWD/tmp/uv CCACHE_BASEDIR=$PWD SKBUILD_BUILD_DIR=build
export CMAKE_ARGS=-DGGML_NATIVE=OFF CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
"$checkout/cmake/toolchains/manylinux.sh" compiler > compiler.env
while read -r variable; do export "${variable?}"; done < compiler.env
unset PYTHONPATH

fail() { echo "FAILED: $*" >&2 && exit 1; }

# Arguments: the command that runs lorabake.
merge_sample() {
  "$@" "${sample[@]}" -o merged.gguf --force
  "$@" verify "${sample[@]}" --merged merged.gguf --quiet
  sha256sum merged.gguf
}

step_clone() {
  rm -rf clone
  git clone --quiet "$checkout" clone
}

step_sdist() {
  rm -rf dist
  python -m build --sdist --outdir dist clone > sdist.log
  python clone/tests/distribution/check_sdist.py dist/*.tar.gz
}

# From the sdist, with no access to any package.
step_wheel() {
  rm -rf builder dist/*.whl wheelhouse
  "$oldest" -m venv builder
  builder/bin/pip install --quiet scikit-build-core pybind11
  PIP_NO_INDEX=1 builder/bin/pip wheel --quiet --no-build-isolation --no-deps --no-cache-dir --wheel-dir dist dist/*.tar.gz
  auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir wheelhouse dist/*.whl
}

step_contents() {
  rm -rf unpacked
  python -m zipfile --extract wheelhouse/*.whl unpacked
  local core=(unpacked/lorabake/_core.*.so)
  python clone/tests/distribution/check_wheel.py wheelhouse/*.whl
  if readelf --dynamic "${core[0]}" | grep -E 'RPATH|RUNPATH'; then fail "the module names a folder of this machine"; fi
  [ "$(nm --dynamic --defined-only --just-symbols "${core[0]}")" = PyInit__core ] || fail "more than the module is exported"
  objdump --disassemble "${core[0]}" | grep --count zmm || fail "the wheel has no AVX-512 code"
}

# Arguments: a command, by its path.
without_compiler() { env -u CC -u CXX PATH=/nonexistent "$@"; }

step_pip() {
  "$oldest" -m venv --clear with-pip
  without_compiler with-pip/bin/pip install --quiet --only-binary :all: wheelhouse/*.whl
  merge_sample without_compiler with-pip/bin/lorabake
}

step_uv() {
  uv venv --quiet --clear --python "$oldest" with-uv
  without_compiler "$(command -v uv)" pip install --quiet --no-build --python with-uv wheelhouse/*.whl
  merge_sample without_compiler with-uv/bin/lorabake
}

# Ivy Bridge has AVX but not AVX2, and Haswell was the first with AVX2.
step_processors() {
  local lorabake=(with-uv/bin/python -m lorabake) processor status
  for processor in qemu64 Nehalem IvyBridge; do
    status=0
    qemu-x86_64 -cpu $processor "${lorabake[@]}" "${sample[@]}" -o merged.gguf --force 2> refusal.txt || status=$?
    [ $status = 1 ] && grep "lacks.*AVX2" refusal.txt && ! grep Traceback refusal.txt || fail "$processor gave $status"
  done
  merge_sample qemu-x86_64 -cpu Haswell,check=off "${lorabake[@]}"
}

# The default tests, with the oldest version of each dependency that pyproject.toml allows.
step_oldest() {
  rm -rf with-oldest
  "$oldest" -m venv with-oldest
  local floors
  floors=$(sed -n '/^dependencies = /{s/>=/~=/g; s/",\|"\]/.0 /g; s/^.*\[//; s/"//g; p}' clone/pyproject.toml)
  # shellcheck disable=SC2086
  with-oldest/bin/pip install --quiet "$(echo wheelhouse/*.whl)[test]" $floors
  merge_sample with-oldest/bin/lorabake
  with-oldest/bin/pytest --quiet clone/tests
}

step_git() {
  rm -rf from-git
  "$newest" -m venv from-git
  from-git/bin/pip install --quiet --no-cache-dir "git+file://$PWD/clone"
  merge_sample from-git/bin/lorabake
  from-git/bin/pip install --quiet mypy
  from-git/bin/mypy --strict clone/tests/distribution/typed_program.py
}

# uv's environments have no pip of their own, and the build downloads ggml with one.
step_uv_git() {
  UV_TOOL_DIR=$PWD/uv-tools UV_TOOL_BIN_DIR=$PWD/uv-bin \
    uv tool install --quiet --reinstall --python "$newest" "git+file://$PWD/clone"
  merge_sample uv-bin/lorabake
}

[ $# -gt 0 ] || set -- clone sdist wheel contents pip uv processors oldest git uv_git
for step in "$@"; do
  printf '\n== %s (at %d s)\n' "$step" "$SECONDS"
  "step_$step"
done
echo "Passed: $*"
