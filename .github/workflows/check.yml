name: Check

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: check-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # torch without CUDA

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # some tests read earlier releases
      - uses: actions/checkout@v6
        with:
          repository: ggml-org/llama.cpp
          ref: b9222
          path: build/llama.cpp
          sparse-checkout: models  # published vocabularies and chat templates
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: actionlint
          create-args: --channel conda-forge actionlint
      - run: micromamba run --name actionlint actionlint
      - run: scripts/setup
      - run: scripts/lint
      - run: scripts/test
        env:
          LLAMA_CPP_MODELS: build/llama.cpp/models
      - run: scripts/conformance
      - if: ${{ !cancelled() && hashFiles('reports/latest/summary.md') }}
        run: cat reports/latest/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: report
          path: reports/latest
          if-no-files-found: ignore
