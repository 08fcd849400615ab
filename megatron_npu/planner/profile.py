"""A profile: what the profiler has measured, and the file in which the planner finds it."""

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_npu.errors import DataError
from megatron_npu.files import atomic_write

NAME = "profile.json"
VERSION = 1
MAX_BYTES = 16 << 20
COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send")


@dataclass(frozen=True)
class Block:
    """The cost of one part of the model, for one micro-batch on one rank. Memory is in bytes."""

    forward: float  # seconds
    backward: float
    parameters: int
    expert_parameters: int  # those of them that expert parallelism spreads
    small_parameters: int  # those in tensors that the optimizer joins
    output: int
    kept: int  # from forward to backward, the output included
    extra: int  # the most that either pass needs beyond that


@dataclass(frozen=True)
class Point:
    """The blocks as measured under one layout and one micro-batch size."""

    tp: int
    sp: bool
    ep: int
    micro_batch: int
    blocks: dict[str, Block]  # embedding, dense, moe, norm and head
    resident: int  # caches and buffers that outlast a step


@dataclass(frozen=True)
class Model:
    """The shape of the whole model, of which only one layer of each kind was measured."""

    name: str
    layers: list[str]  # dense or moe
    hidden_size: int
    sequence_length: int
    experts: int
    experts_per_token: int
    dispatcher: str
    is_tied: bool
    weight_bytes: int
    gradient_bytes: int


@dataclass(frozen=True)
class Hardware:
    """The devices and the versions on which the profile was taken."""

    device: str
    backend: str
    emulated: bool
    ranks: int
    ranks_per_node: int
    torch: str
    megatron: str
    rehearsed: bool = False  # its times are modelled for `device`


@dataclass(frozen=True)
class Optimizer:
    """The optimizer's cost for each parameter."""

    step_seconds: float
    buffer_seconds: float  # to clear, check and scale its gradient
    joining_bytes: float  # for each small one only, during the step


@dataclass(frozen=True)
class Link:
    """The times of the collectives among `ranks` devices, at several sizes in bytes."""

    ranks: int
    sizes: list[int]  # of the whole tensor
    seconds: dict[str, list[float]]  # of each of COLLECTIVES


@dataclass(frozen=True)
class Profile:
    """Everything that the planner knows about a model and a cluster."""

    model: Model
    hardware: Hardware
    optimizer: Optimizer
    links: dict[str, Link]  # "within" a node, and "between" nodes
    points: list[Point]

    def write(self, folder: Path) -> None:
        """Write the profile into `folder`, whole or not at all."""
        folder.mkdir(parents=True, exist_ok=True)
        document = {"version": VERSION, **dataclasses.asdict(self)}
        with atomic_write(folder / NAME) as file:
            file.write(json.dumps(document, indent=1).encode())


def read_profile(folder: Path) -> Profile:
    """Read and check a profile, given its folder or its file."""
    path = folder / NAME if folder.is_dir() else folder
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is larger than 16 MiB")
        document = json.loads(path.read_bytes())
        if document["version"] == VERSION:
            return _checked(_built(Profile, document))
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror}. `megatron-npu profile` writes it as it ends."
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is cut short or damaged ({error!r}). Profile again.") from None
    raise DataError(
        f"{path} has format version {document['version']!r}, and we read {VERSION}. "
        "Upgrade, or profile again."
    )


def _built(kind: Any, value: Any) -> Any:
    """Build a value of the type `kind` from parsed JSON, and raise if the JSON does not fit."""
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        fields = dataclasses.fields(kind)
        given = [f for f in fields if f.default is dataclasses.MISSING or f.name in value]
        return kind(**{f.name: _built(f.type, value[f.name]) for f in given})
    if isinstance(kind, types.GenericAlias) and isinstance(value, typing.get_origin(kind)):
        inner = typing.get_args(kind)[-1]
        if isinstance(value, dict):
            return {key: _built(inner, entry) for key, entry in value.items()}
        return [_built(inner, entry) for entry in typing.cast(list[Any], value)]
    accepted = (int, float) if kind is float else (kind,)
    if type(value) in accepted and (kind is str or 0 <= value < math.inf):
        return value
    raise ValueError(f"{value!r:.40} is no {kind}")


def _checked(profile: Profile) -> Profile:
    needed = {"embedding", "norm", "head", *profile.model.layers}
    if not (profile.points and profile.model.layers and profile.hardware.ranks_per_node):
        raise ValueError("it has no measurement")
    for point in profile.points:
        if not needed <= point.blocks.keys() or 0 in (point.tp, point.ep, point.micro_batch):
            raise ValueError("a measurement is incomplete")
    for link in profile.links.values():
        if (
            link.ranks < 2
            or {len(link.seconds[name]) for name in COLLECTIVES} != {len(link.sizes)}
            or not link.sizes
        ):
            raise ValueError("a link's measurement is incomplete")
    return profile
