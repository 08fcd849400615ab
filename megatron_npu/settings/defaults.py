"""The default of each argument of the last parser, to tell what the user has given."""

from typing import Any

defaults: dict[str, Any] = {}
