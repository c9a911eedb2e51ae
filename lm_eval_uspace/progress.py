"""A progress bar over traces, with tokens a second."""

import time
from typing import Any

from tqdm import tqdm

SLOW_SECONDS = 0.1


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self.bar = tqdm(total=total, desc=label, unit="trace", smoothing=0, mininterval=1)
        self.tokens = 0
        self.started = self.shown = time.monotonic()

    def add_tokens(self, count: int) -> None:
        if not self.tokens:
            self.started = time.monotonic()  # Loading the model is not generating.
        self.tokens += count
        if (now := time.monotonic()) - self.shown >= 1 and now - self.started >= 1:
            self.shown = now
            self.bar.set_postfix_str(f"{self.tokens / (now - self.started):,.0f} tokens/s")

    def finish_one(self) -> None:
        # Slow work ends in groups. tqdm would draw only a group's first trace, and that count
        # and its far too long estimate would stand until the next group ends.
        if not self.bar.update() and self.bar.format_dict["elapsed"] > SLOW_SECONDS * self.bar.n:
            self.bar.refresh()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_error: Any) -> None:
        self.bar.close()
