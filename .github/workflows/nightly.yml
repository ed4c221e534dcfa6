name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # torch without CUDA

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      date: ${{ steps.list.outputs.date }}
      jobs: ${{ steps.list.outputs.jobs }}
      count: ${{ steps.list.outputs.count }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: pip install --constraint constraints.txt .
      - id: list
        run: |
          night=$(date +%F)
          python scripts/nightly_jobs.py "$night" > jobs.json
          {
            echo "date=$night"
            echo "jobs=$(cat jobs.json)"
            echo "count=$(jq length jobs.json)"
          } >> "$GITHUB_OUTPUT"

  judge:
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 150
    env:
      NIGHT: ${{ needs.plan.outputs.date }}
      JOB: ${{ matrix.job }}
      LABEL: ${{ matrix.os }}-${{ matrix.job }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - if: matrix.upstream
        uses: actions/checkout@v6
        with:
          repository: ggml-org/llama.cpp
          path: build/llama.cpp
          fetch-depth: 0  # the build number is the number of commits
          filter: blob:none
      - if: matrix.upstream
        working-directory: build/llama.cpp
        run: |
          cmake -B build -DCMAKE_BUILD_TYPE=Release -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
          cmake --build build --target llama-server --parallel 4
      - uses: actions/cache/restore@v5
        with:
          path: .hypothesis
          key: hypothesis-${{ env.LABEL }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: hypothesis-${{ env.LABEL }}-
      - run: scripts/nightly --date "$NIGHT" --job "$JOB" --llama-cpp-source build/llama.cpp
        timeout-minutes: 120  # leaves time to upload a partial result
      - if: ${{ !cancelled() }}
        run: tail -n 200 "build/nightly/$NIGHT/jobs/$JOB.log"
      - if: ${{ !cancelled() && hashFiles('.hypothesis/**') }}
        uses: actions/cache/save@v5
        with:
          path: .hypothesis
          key: hypothesis-${{ env.LABEL }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-${{ env.LABEL }}
          path: build/nightly/${{ env.NIGHT }}/jobs/${{ env.JOB }}
          overwrite: true

  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 120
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
      - run: scripts/setup && .venv/bin/llm-conformance install ollama vllm litellm
      - run: scripts/test -m ""
        env:
          LLAMA_CPP_MODELS: build/llama.cpp/models

  report:
    needs: [plan, judge]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.publish.outputs.page_url }}report.html
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt .
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          path: jobs
      - name: Merge
        run: llm-conformance report jobs --out site
      - uses: actions/cache/restore@v5
        with:
          path: before
          key: results-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: results-
      - name: Compare with the previous night
        if: hashFiles('before/results.json')
        run: llm-conformance diff before site --common --markdown >> "$GITHUB_STEP_SUMMARY" || [ $? = 1 ]
      - name: Summarise
        run: |
          cat site/summary.md >> "$GITHUB_STEP_SUMMARY"
          llm-conformance ledger site > site/ledger-changes.toml
          mkdir -p before && cp site/results.json before/
      - uses: actions/cache/save@v5
        with:
          path: before
          key: results-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - id: publish
        uses: actions/deploy-pages@v5
      - name: Fail on new faults or missing jobs
        if: ${{ !cancelled() }}
        run: llm-conformance report jobs --out site --check --expect ${{ needs.plan.outputs.count }}
