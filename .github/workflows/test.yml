name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        release: [mc12, mc13, mc14, mc15, mc16, mc17, mc18, mc19, mc20, mc21]
        backend: [cpu, npu]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "tox>=4.21"
      - run: tox run -e ${{ matrix.release }}-${{ matrix.backend }}

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "tox>=4.21"
      - run: tox run -e lint
