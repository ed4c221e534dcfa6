name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.list.outputs.jobs }}
      count: ${{ steps.list.outputs.count }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install tox
      - id: list
        run: |
          python scripts/nightly_jobs.py > jobs.json
          echo "jobs=$(cat jobs.json)" >> "$GITHUB_OUTPUT"
          echo "count=$(jq length jobs.json)" >> "$GITHUB_OUTPUT"

  judge:
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 200
    env:
      TOXENV: ${{ matrix.environment }}
      SHARD: ${{ matrix.shard }}/${{ matrix.shards }}
      JOB: ${{ matrix.os }}-${{ matrix.environment }}-${{ matrix.shard }}
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # torch without CUDA
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: matrix.runtime == 'llama_cpp' || matrix.runtime == 'ollama'
        uses: mamba-org/setup-micromamba@v3
      - uses: actions/cache/restore@v5
        with:
          path: .hypothesis
          key: hypothesis-${{ env.JOB }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: hypothesis-${{ env.JOB }}-
      - run: pip install tox
      - run: tox run
        timeout-minutes: 180  # leaves time to upload a partial result
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: .hypothesis
          key: hypothesis-${{ env.JOB }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-${{ env.JOB }}
          path: build/tox/${{ env.TOXENV }}
          overwrite: true

  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: scripts/setup && .venv/bin/llm-conformance install ollama vllm litellm
      - run: scripts/test -m ""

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
        run: llm-conformance diff before site --markdown >> "$GITHUB_STEP_SUMMARY" || [ $? = 1 ]
      - name: Summarise
        run: |
          cat site/summary.md >> "$GITHUB_STEP_SUMMARY"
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
