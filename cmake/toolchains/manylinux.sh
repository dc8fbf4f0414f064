#!/usr/bin/env bash
# Installs conda-forge's GCC for glibc 2.28 in FOLDER, and prints the environment that builds with it, a variable a line.
# What it links runs wherever a manylinux_2_28 wheel does.
#
#   cmake/toolchains/manylinux.sh FOLDER
set -euo pipefail
folder=$(realpath "$1")
machine=$(uname -m)
platform=linux-${machine/x86_64/64}
[ -d "$folder" ] || micromamba create --yes --quiet --prefix "$folder" --channel conda-forge \
  "gxx_impl_$platform=14" "sysroot_$platform=2.28" >&2
# This GCC would write its own folder into each binary, as a place to search for libraries.
sed -i 's/%{!static:-rpath [^}]*}//' "$folder"/lib/gcc/*/*/specs
echo "CC=$folder/bin/$machine-conda-linux-gnu-gcc"
echo "CXX=$folder/bin/$machine-conda-linux-gnu-g++"
echo "LDFLAGS=-static-libstdc++ -static-libgcc"
