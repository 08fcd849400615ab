PYTHON ?= python3

.PHONY: demo test bench clean

demo: .venv/.ready
	.venv/bin/megatron-npu demo

# The first line builds the environment that the others share.
test: .venv-tox/.ready
	.venv-tox/bin/tox run -e lint
	.venv-tox/bin/tox run-parallel --parallel 2 --parallel-no-spinner -m ci

bench: .venv/.ready
	.venv/bin/python -m benchmarks.dense

clean:
	rm -rf .venv .venv-tox .tox

.venv/.ready: setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python scripts/provision.py demo
	touch $@

.venv-tox/.ready:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/pip install --quiet "tox>=4.21" tox-ignore-env-name-mismatch
	touch $@
