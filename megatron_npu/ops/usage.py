"""Record how each fused operator has run in this process, for the summary and the doctor."""

import collections

from megatron_npu.log import notice

PYTORCH_FORM = "PyTorch form"

# By operator: the forms in which it has run, and the reasons why it could not use its kernel.
forms: dict[str, set[str]] = collections.defaultdict(set)
fallbacks: dict[str, set[str]] = collections.defaultdict(set)


def ran(operator: str, form: str) -> None:
    """Record that an operator runs in `form`, which is a kernel's name or `PYTORCH_FORM`."""
    forms[operator].add(form)


def chosen(operator: str) -> None:
    """Record that an operator is about to run, in a form that is not yet known."""
    forms.setdefault(operator, set())


def fell_back(operator: str, why: str, instead: str) -> None:
    """Record that an operator cannot use its kernel, and tell the user once what runs `instead`."""
    fallbacks[operator].add(why)
    notice(f"{why}; using {instead}.")
