"""How a program that meshctl runs for its own sake gives its answer."""

import json
from typing import Any

PREFIX = "meshctl-result "


def say(result: dict[str, Any]) -> None:
    """As the last thing, and briefly: only the end of the output reaches the caller."""
    print(f"\n{PREFIX}{json.dumps(result)}", flush=True)
