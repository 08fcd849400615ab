"""A model's tensors as plain numbers, also if its files hold them in fp8 or in MXFP4.

DeepSeek and Kimi publish fp8 weights with a scale for each block. gpt-oss publishes its experts in
MXFP4, where 32 numbers of 4 bits share a power of two. Both are read as bf16.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.checkpoints.huggingface.family import Config, refuse
from megatron_npu.checkpoints.huggingface.folders import Region, Source
from megatron_npu.checkpoints.huggingface.links import Shape
from megatron_npu.errors import CheckpointError

FIELD = "quantization_config"
_FP8_SCALES, _MX_NUMBERS, _MX_SCALES = "_scale_inv", "_blocks", "_scales"
# The magnitudes of E2M1, by their three bits. The fourth is the sign.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BLOCK, _E8M0_BIAS = 32, 127


def method_of(config: Config) -> str | None:
    """Return how a config says that its weights are quantized, or refuse a way that we lack."""
    if not (settings := config.get(FIELD)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not (method == "mxfp4" or (method == "fp8" and _is_block(settings))):
        refuse(FIELD, settings)
    return method


def _is_block(settings: dict[str, Any]) -> bool:
    size = settings.get("weight_block_size")
    is_a_pair = isinstance(size, list) and len(size) == 2
    return is_a_pair and all(type(n) is int and n > 0 for n in settings["weight_block_size"])


class Tensors:
    """`shapes` has each tensor as it would be stored without quantization."""

    def __init__(self, source: Source) -> None:
        self._source, self._stored = source, source.shapes()
        self.method = method_of(source.config)
        self.shapes: dict[str, Shape] = {}
        for name, shape in self._stored.items():
            if self._is_mxfp4(plain := name.removesuffix(_MX_NUMBERS)) and plain != name:
                self.shapes[plain] = self._check_mxfp4(plain)
            elif not self._holds_scales(name):
                self.shapes[name] = shape
            if self._is_fp8(name):
                self._check_fp8(name)

    def read(self, name: str, region: Region = ()) -> Tensor:
        """Return a tensor, or the part that `region` indexes. Only that part is read."""
        if self._is_fp8(name):
            return self._read_fp8(name, *region)
        if self._is_mxfp4(name):
            return self._read_mxfp4(name, *region)
        tensor = self._source.read(name, region)
        if not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise CheckpointError(f"{name} is {tensor.dtype}. Dequantize the model first.")
        return tensor

    def _is_fp8(self, name: str) -> bool:
        return self.method == "fp8" and name + _FP8_SCALES in self._stored

    def _is_mxfp4(self, name: str) -> bool:
        parts = (name + _MX_NUMBERS, name + _MX_SCALES)
        return self.method == "mxfp4" and all(part in self._stored for part in parts)

    def _holds_scales(self, name: str) -> bool:
        if name.endswith(_FP8_SCALES):
            return self.method == "fp8" and name.removesuffix(_FP8_SCALES) in self._stored
        return name.endswith(_MX_SCALES) and self._is_mxfp4(name.removesuffix(_MX_SCALES))

    def _check_fp8(self, name: str) -> None:
        shape, block = self._stored[name], self._source.config[FIELD]["weight_block_size"]
        blocks = tuple(-(-size // step) for size, step in zip(shape, block, strict=False))
        if len(shape) != 2 or self._stored[name + _FP8_SCALES] != blocks:
            raise CheckpointError(f"{name + _FP8_SCALES} has no scale for each block of {block}.")

    def _check_mxfp4(self, name: str) -> Shape:
        """Return [experts, inputs, outputs]. The files have the inputs last, two to a byte."""
        numbers, scales = self._stored[name + _MX_NUMBERS], self._stored[name + _MX_SCALES]
        if len(scales) != 3 or numbers != (*scales, _MX_BLOCK // 2):
            raise CheckpointError(f"{name + _MX_NUMBERS} and its scales are not in MXFP4's shapes.")
        experts, outputs, blocks = scales
        return experts, blocks * _MX_BLOCK, outputs

    def _read_fp8(self, name: str, rows: Any = slice(None), columns: Any = slice(None)) -> Tensor:
        height, width = self._source.config[FIELD]["weight_block_size"]
        all_rows, all_columns = map(torch.arange, self.shapes[name])
        scales = self._source.read(name + _FP8_SCALES).float()[:, all_columns[columns] // width]
        values = self._source.read(name, (rows, columns)).float()
        return values.mul_(scales[all_rows[rows] // height]).bfloat16()

    def _read_mxfp4(
        self, name: str, expert: Any, inputs: Any = slice(None), outputs: Any = slice(None)
    ) -> Tensor:
        packed = self._source.read(name + _MX_NUMBERS, (expert, outputs))
        exponents = self._source.read(name + _MX_SCALES, (expert, outputs)).int() - _E8M0_BIAS
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).int()
        values = torch.tensor([*_E2M1, *(-magnitude for magnitude in _E2M1)])[codes]
        return values.ldexp(exponents[..., None]).flatten(-2).bfloat16().t()[inputs]
