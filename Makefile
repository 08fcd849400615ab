PYTHON ?= python3

.PHONY: demo test test-all test-npu bench clean

demo: .venv/.ready
	.venv/bin/megatron-npu demo

test: .venv-tox/.ready
	.venv-tox/bin/tox run-parallel --parallel 2 --parallel-no-spinner -m ci

test-all: .venv-tox/.ready
	@test -f "$(MEGATRON_LM_PATH)/pretrain_gpt.py" || { \
		echo "Set MEGATRON_LM_PATH to a checkout of NVIDIA/Megatron-LM at core_v0.12.1."; exit 1; }
	.venv-tox/bin/tox run-parallel --parallel 2 --parallel-no-spinner -m all

# In your own environment, on real NPUs. Several pools of ranks share each device.
test-npu:
	$(PYTHON) -m pip install --quiet hypothesis matplotlib pytest
	MEGATRON_NPU_BACKEND=npu HCCL_HOST_SOCKET_PORT_RANGE=auto HCCL_NPU_SOCKET_PORT_RANGE=auto \
		TORCH_NPU_FALLBACK_CPU_DISABLE=1 $(PYTHON) -m pytest

bench: .venv-tox/.ready
	.venv-tox/bin/tox run -e mc21-bench

clean:
	rm -rf .venv .venv-tox .tox

.venv/.ready: setup.py
	$(PYTHON) scripts/provision.py demo .venv
	touch $@

.venv-tox/.ready:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/pip install --quiet "tox>=4.21"
	touch $@
