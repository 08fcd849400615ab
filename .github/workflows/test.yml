name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-latest
    timeout-minutes: 180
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

  # NVIDIA's own pretrain_gpt.py and megatron.legacy, which no wheel has.
  checkouts:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { tag: core_v0.12.1, environment: mindspeed-cpu }
          - { tag: core_v0.12.1, environment: checkout-npu }
          - { tag: core_v0.17.1, environment: legacy-cpu }
          - { tag: core_v0.19.0, environment: checkout-cpu }
    env:
      MEGATRON_LM_PATH: ${{ github.workspace }}/Megatron-LM
    steps:
      - uses: actions/checkout@v4
        with:
          path: megatron_npu
      - uses: actions/checkout@v4
        with:
          repository: NVIDIA/Megatron-LM
          ref: ${{ matrix.tag }}
          path: Megatron-LM
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.environment == 'mindspeed-cpu'
        uses: mamba-org/setup-micromamba@v2
      - run: pip install "tox>=4.21"
      - run: tox run -e ${{ matrix.environment }}
        working-directory: megatron_npu

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "tox>=4.21"
      - run: tox run -e lint
