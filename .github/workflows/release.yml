# A tag vX.Y.Z makes a draft release with the source distribution, the wheels and the C library.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    uses: ./.github/workflows/test.yml

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: The tag is the version
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: pip install build cmake ninja
      - run: python -m build --sdist
      - run: python tests/distribution/check_sdist.py dist/*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15, macos-15-intel]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install cibuildwheel==4.4.0
      - run: cibuildwheel --output-dir dist
      - run: python tests/distribution/check_wheel.py dist/*.whl
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  c-library:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, platform: linux-x86_64 }
          - { os: ubuntu-24.04-arm, platform: linux-aarch64 }
          - { os: windows-2025, platform: windows-x86_64 }
          - { os: macos-15, platform: macos-arm64 }
          - { os: macos-15-intel, platform: macos-x86_64 }
    runs-on: ${{ matrix.os }}
    env:
      NAME: liblorabake-${{ github.ref_name }}-${{ matrix.platform }}
      MACOSX_DEPLOYMENT_TARGET: "11.0"
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install cmake ninja
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - name: Choose a compiler for glibc 2.28
        if: runner.os == 'Linux'
        run: cmake/toolchains/manylinux.sh "$RUNNER_TEMP/compiler" >> "$GITHUB_ENV"
      - name: Choose MinGW-w64
        if: runner.os == 'Windows'
        run: printf 'CC=gcc\nCXX=g++\n' >> "$GITHUB_ENV"
      - name: Build
        run: |
          cmake -S . -B build -G Ninja -DGGML_NATIVE=OFF -DGGML_METAL=OFF -DGGML_ACCELERATE=OFF -DCMAKE_INSTALL_LIBDIR=lib
          cmake --build build
          cmake --install build --strip --prefix "$NAME"
          test -f "$NAME/share/licenses/lorabake/ggml/LICENSE"
          test "$RUNNER_OS" != Windows || test -d "$NAME/share/licenses/lorabake/mingw-w64"
      - name: Merge with a program that links it
        run: |
          cmake -S tests/native/consumer -B consumer -G Ninja -DCMAKE_PREFIX_PATH="$PWD/$NAME"
          cmake --build consumer
          PATH="$PWD/$NAME/bin:$PATH" consumer/consumer tests/stored/v1/{merged,adapter}.gguf again.gguf
      - name: Pack
        run: |
          mkdir dist
          if [ "$RUNNER_OS" = Windows ]; then
            cmake -E tar cf "dist/$NAME.zip" --format=zip "$NAME"
          else
            cmake -E tar czf "dist/$NAME.tar.gz" "$NAME"
          fi
      - uses: actions/upload-artifact@v6
        with:
          name: c-library-${{ matrix.platform }}
          path: dist/*

  draft:
    needs: [test, sdist, wheels, c-library]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
