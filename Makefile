PYTHON ?= python3

.PHONY: demo test bench clean

demo: .venv/.ready
	.venv/bin/megatron-npu demo

test: .venv-tox/.ready
	.venv-tox/bin/tox run-parallel --parallel 2 --parallel-no-spinner -m ci

bench: .venv/.ready
	.venv/bin/python -m benchmarks.dense

clean:
	rm -rf .venv .venv-tox .tox

.venv/.ready: setup.py
	$(PYTHON) scripts/provision.py demo .venv
	touch $@

.venv-tox/.ready:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/pip install --quiet "tox>=4.21"
	touch $@
