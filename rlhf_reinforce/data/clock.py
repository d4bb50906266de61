"""The time that chat templates are told. Some print the date, which must not change a run's prompts at midnight."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass
class Clock:
    """Stands still. Pass its `strftime_now` to `apply_chat_template`, where it hides transformers' own."""

    now: datetime = field(default_factory=datetime.now)
    was_read: bool = False

    def strftime_now(self, format: str) -> str:  # templates may call it by this keyword
        self.was_read = True
        return self.now.strftime(format)
