"""What an option is. Its flag, config field, file key, validation and docs derive from this."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_npu.errors import OptionError
from megatron_npu.settings.options.sections import shown


def flag_of(name: str) -> str:
    """The flag that sets an argument of this name."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Option:
    """One option of ours, declared once."""

    name: str
    type: type
    default: Any
    help: str
    choices: tuple[Any, ...] | None = None
    # Makes the value out of a flag's text or out of what code passes. Raises ValueError.
    parse: Callable[[Any], Any] | None = None
    # An environment variable that replaces the default.
    variable: str | None = None
    # Otherwise it concerns the run, and is no field of a TransformerConfig.
    in_config: bool = True
    # It changes what the model computes. So --use-checkpoint-args restores it, `convert` and
    # `generate` heed it, and legacy models refuse it unless they are known to have it.
    defines_model: bool = False
    # Existing scripts pass the bare flag to mean False.
    flag_turns_off: bool = False
    # The flag takes several words, which `parse` gets as a list.
    takes_words: bool = False
    # The flag's word may be left out, which means True.
    word_is_optional: bool = False

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def check(self, value: Any) -> Any:
        """Return `value` in the option's own form, if the option can take it."""
        if self.parse is not None:
            try:
                return None if value is None else self.parse(value)
            except OptionError:
                raise
            except ValueError as error:
                raise OptionError(f"{self.name} must be {error}, not {shown(value)}.") from None
        # Not isinstance: True would pass for an int.
        if type(value) is not self.type or (self.choices and value not in self.choices):
            expected = f"one of {self.choices}" if self.choices else f"a {self.type.__name__}"
            raise OptionError(f"{self.name} must be {expected}, not {shown(value)}.")
        return value

    def _from_flag(self, text: str) -> Any:
        try:
            return self.check(text)
        except OptionError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    def add_flag(self, group: "argparse._ActionsContainer", default: Any) -> None:
        parsing: dict[str, Any] = {
            "type": self._from_flag if self.parse else self.type,
            "choices": self.choices,
        }
        flags = [self.flag]
        if self.flag_turns_off:
            flags, parsing = [self.flag, f"--no-{self.flag[2:]}"], {"action": "store_false"}
        elif self.takes_words:
            parsing = {"nargs": "+"}
        elif self.word_is_optional:
            parsing |= {"nargs": "?", "const": self.check(True)}
        elif self.name.startswith("no_"):  # which argparse would take for a negation
            parsing = {"action": "store_true"}
        elif self.type is bool:
            parsing = {"action": argparse.BooleanOptionalAction}
        group.add_argument(*flags, dest=self.name, default=default, help=self.help, **parsing)
