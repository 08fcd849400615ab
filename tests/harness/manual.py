"""Read the commands out of a page of the manual, and run them as it prints them."""

import re
import shlex
import string
import sys
from pathlib import Path
from typing import NamedTuple

from tests.harness.forkserver import ROOT
from tests.support import forked, run


class Step(NamedTuple):
    script: str
    expected: list[str]  # lines of the output, in order, with ... for any text


def steps(page, start, end):
    """Return the shell blocks from one heading up to another, each with the output shown for it."""
    text = (ROOT / "docs" / page).read_text()
    section = text[text.index(f"## {start}") : text.index(f"## {end}")]
    found = []
    for language, body in re.findall(r"```(\w+)\n(.*?)```", section, flags=re.DOTALL):
        if language == "sh":
            found.append(Step(body, []))
        else:
            found[-1].expected.extend(body.splitlines())
    return found


def assert_shows(output, expected):
    lines = iter(output.splitlines())
    for wanted in expected:
        pattern = ".*".join(re.escape(piece.strip()) for piece in wanted.split("..."))
        is_there = any(re.fullmatch(pattern, line.strip()) for line in lines)
        assert is_there, f"The output lacks {wanted!r}:\n{output[-3000:]}"


class ForkingShell:
    """Runs the few kinds of command that the manual has, without importing torch for each."""

    def __init__(self, folder):
        self.folder, self.variables = folder, {}

    def run(self, script):
        """Return what the script's last command printed."""
        if heredoc := re.fullmatch(r"python - <<'EOF'\n(.*)EOF\n", script, flags=re.DOTALL):
            return self._python("-c", heredoc[1])
        if assignment := re.match(r'(\w+)="(.*?)"\n', script, flags=re.DOTALL):
            self.variables[assignment[1]] = " ".join(assignment[2].split())
            script = script[assignment.end() :]
        for line in script.replace("\\\n", " ").strip().splitlines():
            match shlex.split(string.Template(line).substitute(self.variables)):
                case ["megatron-npu", *words]:
                    output = self._python("-m", "megatron_npu", *words)
                case ["hf", *words]:
                    output = run(
                        Path(sys.executable).with_name("hf"), *words, cwd=self.folder
                    ).stdout
                case ["torchrun", "--nproc-per-node", ranks, *words]:
                    output = self._python(*words, ranks=int(ranks))
                case _:
                    raise ValueError(f"This shell cannot run: {line}")
        return output

    def _python(self, *words, ranks=1):
        result = forked(*words, ranks=ranks, cwd=self.folder)
        return result.stdout + result.stderr


class RealShell:
    """Runs each block in bash, with the installed commands."""

    def __init__(self, folder, **environment):
        self.folder, self.environment = folder, environment
        self.assignments = f"PATH={Path(sys.executable).parent}:$PATH\n"

    def run(self, script):
        result = run("bash", "-ec", self.assignments + script, cwd=self.folder, **self.environment)
        if assignment := re.match(r'\w+=".*?"\n', script, flags=re.DOTALL):
            self.assignments += assignment[0]
        return result.stdout + result.stderr
