"""Describe what this version offers to programs, as plain data that a later one is held against.

A description is nested dictionaries. A list holds things that are accepted, in no order, so a later
version may lengthen it. The exception is a list under the key "required", which may only shrink.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.metadata
import inspect
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import yaml

import megatron_npu
from tests.promises import samples
from tests.promises.examples import ARCHIVE, PLAN, RECORDS, command, unpack
from tests.support import forked, write_files
from tests.training.scripts import SMALL

RECORD = "interface.yaml"


def narrowed(promised, offered, path=""):
    """Return a line for each thing that `promised` has and `offered` has lost or changed."""
    if isinstance(promised, dict) and isinstance(offered, dict):
        lines = []
        for key, value in promised.items():
            if key in offered:
                lines += narrowed(value, offered[key], f"{path}/{key}")
            else:
                lines.append(f"{path}/{key} is gone")
        return lines
    if isinstance(promised, list) and isinstance(offered, list):
        if path.endswith("/required"):
            return [f"{path} has gained {entry}" for entry in offered if entry not in promised]
        return [f"{path} has lost {entry}" for entry in promised if entry not in offered]
    return [] if promised == offered else [f"{path} was {promised!r}, and is {offered!r}"]


def signature(function):
    """Each way of passing an argument to `function`, and the defaults."""
    parameters = inspect.signature(function).parameters.values()
    takes, defaults, required = [], {}, []
    for position, parameter in enumerate(parameters):
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is parameter.VAR_POSITIONAL:
            takes.append("*")
        elif parameter.kind is parameter.VAR_KEYWORD:
            takes.append("**")
        else:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                takes.append(f"{parameter.name} at {position}")
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                takes.append(f"{parameter.name}=")
            if parameter.default is parameter.empty:
                required.append(parameter.name)
            else:
                defaults[parameter.name] = repr(parameter.default)
    return {"takes": takes, "defaults": defaults, "required": required}


def _class(kind):
    """The constructor, and the public methods that we define."""
    methods = {
        name: signature(getattr(kind, name))
        for name, member in inspect.getmembers(kind, inspect.isroutine)
        if not name.startswith("_") and member.__module__.startswith("megatron_npu.")
    }
    return {"__init__": signature(kind), **methods}


def _attributes(instance):
    return [name for name in dir(instance) if not name.startswith("_")]


def python_names():
    from megatron.core import distributed, parallel_state

    from megatron_npu import auto, generation, mixed_layout
    from megatron_npu.features.decoding.search import Settings
    from megatron_npu.legacy.model import gpt_model as legacy  # no wheel has the class itself

    adaptation = megatron_npu.exec_adaptation()
    ddp = distributed.DistributedDataParallel
    aliases = ("group", "rank", "world_size")
    return {
        "megatron_npu": megatron_npu.__all__,
        "exec_adaptation": signature(megatron_npu.exec_adaptation),
        "Adaptation": {
            "attributes": _attributes(adaptation),
            "report": signature(adaptation.report),
            "undo": signature(adaptation.undo),
        },
        "Adaptation.patches": [
            name for name in ("target", "status", "reason") if hasattr(adaptation.patches[0], name)
        ],
        "MegatronNpuError": [base.__name__ for base in megatron_npu.MegatronNpuError.__mro__],
        "auto.adaptation": auto.adaptation is adaptation,
        "generation.Generator": _class(generation.Generator),
        "generation.generate": signature(generation.generate),
        "generation.stream": signature(generation.stream),
        "generation's **settings": signature(Settings),
        "mixed_layout.Encoder": _class(mixed_layout.Encoder),
        "legacy GPTModel.from_pretrained": signature(legacy.from_pretrained),
        "legacy GPTModel.generate": signature(legacy.generate),
        "parallel_state": [
            name
            for name in (f"get_expert_parallel_{alias}" for alias in aliases)
            if hasattr(parallel_state, name)
        ],
        "DistributedDataParallel.start_param_sync": _kinds_of_parameters(ddp),
    }


def _kinds_of_parameters(ddp):
    """The values of `dense_or_moe_group` that a wrapped model takes."""
    from megatron_npu.backends.groups import process_group
    from tests.harness import workload
    from tests.harness.job import Job

    with process_group(), workload.model_parallel():
        [model] = workload.Trainer(Job(distributed_optimizer=True)).wrapped
        return _accepted(
            lambda kind: ddp.start_param_sync(model, dense_or_moe_group=kind), ["dense", "moe"]
        )


def _accepted(attempt, candidates):
    """Those of the candidates for which `attempt` neither raises nor exits."""
    accepted = []
    for candidate in candidates:
        quiet = io.StringIO()
        with (
            contextlib.suppress(Exception, SystemExit),
            contextlib.redirect_stdout(quiet),
            contextlib.redirect_stderr(quiet),
        ):
            attempt(candidate)
            accepted.append(candidate)
    return accepted


class _Caught(BaseException):
    """Carries a parser out of the function that has built it."""


def _parser_of(function, having):
    """The parser that `function` is about to use: the first with an action that `having` likes."""
    parse = argparse.ArgumentParser.parse_known_args

    def catch(parser, *args, **kwargs):
        if any(having(action) for action in parser._actions):
            raise _Caught(parser)
        return parse(parser, *args, **kwargs)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
            function()
    except _Caught as caught:
        return caught.args[0]
    raise AssertionError(f"{function} has parsed nothing")


def _uses(parser, flag, action):
    """The spellings of `flag`, each with a sample of what follows it, that `parser` takes."""
    if action.nargs == 0:
        return [flag]

    def parse(text):
        words = text.split()
        assert len(words) == 1 or action.nargs in ("+", "*", "...", len(words))
        parser._get_values(action, words)

    texts = _accepted(parse, samples.words_for(flag, action))
    bare = [flag] if action.nargs in ("?", "*") else []
    return bare + [f"{flag} {text}" for text in texts]


def commands():
    [script] = importlib.metadata.entry_points(group="console_scripts", name="megatron-npu")
    main = _parser_of(script.load(), lambda action: isinstance(action, argparse._SubParsersAction))
    [subparsers] = main._subparsers._group_actions
    return {name: _command(parser) for name, parser in subparsers.choices.items()}


def _command(parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    arguments = {f"#{n}": action for n, action in enumerate(positionals, 1)}
    arguments |= parser._option_string_actions
    return {
        "takes": [use for flag, action in arguments.items() for use in _uses(parser, flag, action)],
        "defaults": {
            flag: repr(action.default)
            for flag, action in arguments.items()
            if action.default not in (None, False, argparse.SUPPRESS)
        },
        "required": [flag for flag, action in arguments.items() if action.required],
    }


def _training_uses():
    from megatron.training import arguments

    sys.argv = ["pretrain_gpt.py"]
    parser = _parser_of(arguments.parse_args, lambda action: action.dest == "num_layers")
    flags = parser._option_string_actions
    return [use for flag, action in flags.items() for use in _uses(parser, flag, action)]


def _validate(use):
    """Raise unless a launch line with `use` in it passes Megatron's validation, and ours."""
    from megatron.training import arguments

    megatron_npu.exec_adaptation()
    company = samples.COMPANY.get(use, samples.COMPANY.get(use.split()[0], ""))
    sys.argv = ["pretrain_gpt.py", *f"{SMALL} {company} {use}".split()]
    with mock.patch.dict(os.environ, WORLD_SIZE="2"):
        arguments.validate_args(arguments.parse_args())


def training_flags():
    """What the training command line takes beyond upstream Megatron's."""
    uses = _training_uses()
    megatron_npu.exec_adaptation().undo()
    upstream = set(_training_uses())
    ours = [use for use in uses if use not in upstream]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(write_files(folder, samples.FILES))
        return {"parsed": ours, "valid": _accepted(_validate, ours)}


def options():
    """Each option as an attribute of `args`, a field of the config, a keyword and a file's key."""
    from megatron.core.transformer import TransformerConfig
    from megatron.training import arguments

    from megatron_npu.settings.options import OPTIONS

    sys.argv = ["pretrain_gpt.py"]
    args = arguments.parse_args()
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    fields = {field.name for field in dataclasses.fields(config)}
    described = {}
    for name, option in OPTIONS.items():
        described[name] = {"in args": repr(getattr(args, name))}
        if name in fields:
            described[name]["in the config"] = repr(getattr(config, name))
        described[name] |= _values_taken(name, samples.values_for(option))
    return described


def _values_taken(name, values):
    def as_keyword(value):
        megatron_npu.exec_adaptation(**{name: value})

    def as_key(value):
        megatron_npu.exec_adaptation(config={"patch": {name: value}})

    ways = {"as a keyword": as_keyword, "in a file": as_key}
    return {way: [*map(repr, _accepted(attempt, values))] for way, attempt in ways.items()}


def file_keys():
    """What a model file and FSDP2's file may hold, beside the options."""
    from megatron.training import arguments, global_vars

    def read_with(flags):
        def read(text):
            Path("file.yaml").write_text(text)
            sys.argv = ["pretrain_gpt.py", *f"{SMALL} {flags} file.yaml".split()]
            with mock.patch.dict(os.environ, WORLD_SIZE="2"):
                global_vars.set_args(arguments.validate_args(arguments.parse_args()))

        return read

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        fsdp2 = _accepted(read_with("--use-torch-fsdp2 --fsdp2-config-path"), samples.FSDP2_FILES)
        models = _accepted(read_with("--patch-config"), samples.MODEL_FILES)
    return {"--fsdp2-config-path": fsdp2, "--patch-config": models}


def _shape(value):
    """The keys of a JSON value and the types at its leaves."""
    if isinstance(value, dict):
        return {key: _shape(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return {"each": _shape(value[0])}
    return "number" if type(value) in (int, float) else type(value).__name__


def json_output():
    """What the commands print under --json."""
    lines = ["demo --json --steps 1", "doctor --json", "patches --json", PLAN]
    with tempfile.TemporaryDirectory() as folder:
        unpack(max(RECORDS.glob(f"*/*/{ARCHIVE}")).parent, folder)  # for its profile
        outputs = {line.split()[0]: command(folder, line, check=False) for line in lines}
    outputs["demo"] = outputs["demo"].splitlines()[-1]
    shapes = {name: _shape(json.loads(output)) for name, output in outputs.items()}
    shapes["plan"]["each"]["basis"] = "object"  # its keys are prose, and differ from plan to plan
    return shapes


PARTS = {
    part.__name__: part
    for part in (python_names, commands, training_flags, options, file_keys, json_output)
}


def describe(part):
    """In a process of its own, since trying the options changes their defaults."""
    if part == json_output.__name__:  # which starts processes itself
        return json_output()
    with tempfile.NamedTemporaryFile("r") as file:
        forked("-m", __name__, part, file.name)
        return yaml.safe_load(file)


if __name__ == "__main__":
    part, destination = sys.argv[1:]
    megatron_npu.exec_adaptation()
    Path(destination).write_text(yaml.safe_dump(PARTS[part]()))
