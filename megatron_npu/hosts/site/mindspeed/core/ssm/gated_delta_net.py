"""ms-swift imports these for any model under context parallelism. Few models call them."""

from typing import NoReturn

from megatron_npu.errors import UnsupportedError


def tensor_a2a_cp2hp(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError("A gated delta net needs Megatron 0.18 under context parallelism.")


tensor_a2a_hp2cp = tensor_a2a_cp2hp
