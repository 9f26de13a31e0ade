# The gate: the committed reports must follow from their evidence, and each entry of reports.yml must end as it expects.
name: parity

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: parity-${{ github.ref }}
  cancel-in-progress: true

env:
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  # What a reviewer can do too: the base install, with no model.
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt .
      - run: parity verify outputs
      - run: parity index outputs --site build/site
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: build/site

  gate:
    name: gate (${{ matrix.name }})
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: linux
            runner: ubuntu-latest
            extras: all
            only: "*"
          - name: macos
            runner: macos-latest # Apple silicon
            extras: mlx
            only: "mlx*"
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    defaults:
      run:
        shell: bash -leo pipefail {0} # a login shell activates the environment
    env:
      EXTRAS: ${{ matrix.extras }}
      ONLY: ${{ matrix.only }}
      SUMMARY: build/summary-${{ matrix.name }}.md
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: parity
          condarc: "channels: [conda-forge]"
          create-args: python=3.11 pip ${{ runner.os == 'Linux' && 'libopenblas llama.cpp=9222=cpu*' || '' }}
      - name: Install torch without CUDA's libraries, which would fill the disk
        if: runner.os == 'Linux'
        run: pip install --no-deps --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - run: pip install --constraint constraints.txt ".[$EXTRAS]"
      - run: parity run reports.yml --only "$ONLY" --summary "$SUMMARY"
      - name: Publish the summary
        if: ${{ !cancelled() }}
        run: |
          mkdir -p build
          test -f "$SUMMARY" || echo "### parity: the run did not start" > "$SUMMARY"
          printf '\nOn %s %s.\n\n' "$RUNNER_OS" "$RUNNER_ARCH" >> "$SUMMARY"
          cat "$SUMMARY" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: summary-${{ matrix.name }}
          path: ${{ env.SUMMARY }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports-${{ matrix.name }}
          path: outputs

  # The one job that may write runs none of the repository's code. A fork's token cannot comment, and needs no more than
  # the summary on the run's page.
  comment:
    needs: gate
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: summary-*
          merge-multiple: true
      - name: Comment on the pull request
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: cat summary-*.md | gh pr comment "$NUMBER" --body-file - --edit-last --create-if-none
