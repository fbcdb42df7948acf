# Needs a self-hosted runner with an NVIDIA driver and the label "gpu", so it starts only by hand.
name: GPU

on: workflow_dispatch

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    env:
      MYLIB_CACHE_DIR: ${{ github.workspace }}/build/cache
    steps:
      - uses: actions/checkout@v4
      - run: make .venv/.has-test .venv/.has-cuda .venv/.has-peers
      # pip's wheel of compute-sanitizer lacks the helpers that start a program.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: sanitizer
          create-args: -c conda-forge cuda-sanitizer-api=13
      - id: kernels
        run: echo "key=$(.venv/bin/python -m mylib key)" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: ${{ env.MYLIB_CACHE_DIR }}
          key: mylib-${{ steps.kernels.outputs.key }}
      - run: PYTHON=.venv/bin/python micromamba run -n sanitizer scripts/gpu_check.sh all
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-check
          path: out/gpu
