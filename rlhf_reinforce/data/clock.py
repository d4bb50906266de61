"""The time that chat templates are told. Some print the date, which must not change a run's prompts at midnight."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime

_CALL = re.compile(r"""strftime_now\(\s*(?:format\s*=\s*)?(["'])(.*?)\1\s*\)""")


@dataclass
class Clock:
    """Stands still."""

    now: datetime = field(default_factory=datetime.now)
    was_read: bool = False

    def dated(self, template: str) -> str:
        """With this time written in for each `strftime_now("...")`, since transformers passes templates no function."""
        template, calls = _CALL.subn(lambda call: json.dumps(self.now.strftime(call[2]), ensure_ascii=False), template)
        self.was_read |= calls > 0
        return template
