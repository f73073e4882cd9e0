# Builds the wheels, the sdist and WanGP's library. A tag also gets them in a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # The binding needs only torch's headers and its CPU library.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  linux:
    runs-on: ubuntu-latest
    # torch's own build image: the oldest glibc that torch runs on, with the CUDA toolkit.
    container: pytorch/manylinux2_28-builder:cuda13.0
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          /opt/python/cp312-cp312/bin/python -m venv .venv
          .venv/bin/pip install --index-url "$TORCH_INDEX" torch
          make wheel sdist CUDACXX=/usr/local/cuda/bin/nvcc
          .venv/bin/pip install auditwheel patchelf
          PATH=$PWD/.venv/bin:$PATH auditwheel repair --plat manylinux_2_28_x86_64 \
            --exclude 'libtorch*' --exclude 'libc10*' --wheel-dir release dist/*.whl
          cp dist/*.tar.gz release/
      - name: Try it under the oldest torch
        run: |
          PYTHON=$PWD/.venv/bin/python .ci/try-install --extra-index-url "$TORCH_INDEX" \
            "torch==2.10.*" "$PWD"/release/*.whl
      - uses: actions/upload-artifact@v4
        with: { name: linux, path: release/*, if-no-files-found: error }

  windows:
    runs-on: windows-2022
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - uses: ilammy/msvc-dev-cmd@v1
      - uses: Jimver/cuda-toolkit@v0.2.27
        with:
          cuda: "13.0.0"
          method: network
          sub-packages: '["nvcc", "crt", "nvvm", "nvptxcompiler", "cudart", "thrust"]'
      - name: Build
        # In bash, Git's link.exe would hide the linker.
        shell: pwsh
        env:
          CMAKE_GENERATOR: Ninja
        run: |
          $PSNativeCommandUseErrorActionPreference = $true
          python -m pip install --index-url $env:TORCH_INDEX torch
          python -m pip install cmake ninja scikit-build-core
          python -m pip wheel --verbose --no-build-isolation --no-deps --wheel-dir release . `
            --config-settings=cmake.define.BITROOF_RELEASE_GPUS=ON
          python -m zipfile --extract (Get-Item release/*.whl) unpacked
          Copy-Item unpacked/bitroof/lib/wangp_int8.dll, unpacked/bitroof/lib/bitroof.dll release
      - name: Try it under the oldest torch
        run: PYTHON=python .ci/try-install "torch==2.10.*" "$PWD"/release/*.whl
      - uses: actions/upload-artifact@v4
        with: { name: windows, path: release/*, if-no-files-found: error }

  draft:
    if: github.ref_type == 'tag'
    needs: [linux, windows]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { path: release, merge-multiple: true }
      - run: gh release create "$GITHUB_REF_NAME" release/* --draft --verify-tag
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
