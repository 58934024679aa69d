# For .github/workflows/ in a backend's repository: one runner for each device, then all the reports side by side.
name: conformance

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  # Set this repository variable to the project's git URL, ending in @COMMIT. The project is not on PyPI.
  SUITE: git+${{ vars.PORTABLE_SAMPLING_URL }}

jobs:
  check:
    # A self-hosted runner must not run the code of a stranger's pull request.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: cpu, runner: ubuntu-latest, backend: eager, device: cpu }
          - { name: h100, runner: [self-hosted, h100], backend: cuda, device: cuda }
          - { name: ascend-910b, runner: [self-hosted, ascend-910b], backend: ascend, device: npu }
          - { name: max-1550, runner: [self-hosted, max-1550], backend: xpu, device: xpu }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install, keeping the runner's own torch and Triton
        run: |
          python3 -m venv --system-site-packages .venv
          .venv/bin/pip install "portable-sampling[conformance] @ $SUITE" .
          mkdir -p known-failures && touch known-failures/${{ matrix.name }}.txt
      - name: Check
        run: >-
          .venv/bin/portable-sampling check --backend ${{ matrix.backend }} --device ${{ matrix.device }}
          --known-failures known-failures/${{ matrix.name }}.txt
          --json reports/${{ matrix.name }}.json --junit reports/${{ matrix.name }}.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.name }}
          path: reports/

  compare:
    needs: check
    if: ${{ !cancelled() && needs.check.result != 'skipped' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          merge-multiple: true
          path: reports
      - name: Compare
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --no-deps "$SUITE" msgspec  # Reading reports needs no torch.
          .venv/bin/portable-sampling compare reports
