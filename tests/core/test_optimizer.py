import pytest
import torch
from megatron.core.fp8_utils import quantize_param_shard

from megatron_npu.errors import UnsupportedError


def test_quantizing_no_parameter_is_harmless_and_any_other_is_refused():
    assert quantize_param_shard([], [], [], None) is None
    weight = torch.zeros(4, dtype=torch.float8_e4m3fn)
    with pytest.raises(UnsupportedError, match="no fp8"):
        quantize_param_shard([weight], [torch.zeros(4)], [0], None)
