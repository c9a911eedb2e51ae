"""A progress bar over traces, with tokens a second."""

import time

from tqdm import tqdm

SLOW_SECONDS = 0.1


class Progress:
    """Shown from the start of a `with` block, or after `delay` seconds of it. Not for one trace."""

    def __init__(self, label: str, total: int, delay: float = 0) -> None:
        self.label, self.total, self.delay = label, total, delay
        self.tokens = 0
        self.started = self.shown = 0.0

    def add_tokens(self, count: int) -> None:
        if not self.tokens:
            self.started = time.monotonic()  # Starting an engine is not generating.
        self.tokens += count
        if (now := time.monotonic()) - self.shown >= 1 and now - self.started >= max(1, self.delay):
            self.shown = now
            self.bar.set_postfix_str(f"{self.tokens / (now - self.started):,.0f} tokens/s")

    def finish_one(self) -> None:
        # Slow work ends in groups. tqdm would draw only a group's first trace, and that count
        # and its far too long estimate would stand until the next group ends.
        if (
            self.total > 1
            and not self.bar.update()
            and self.bar.format_dict["elapsed"] > SLOW_SECONDS * self.bar.n
        ):
            self.bar.refresh()

    def __enter__(self) -> "Progress":
        self.bar = tqdm(
            total=self.total,
            desc=self.label,
            unit="trace",
            smoothing=0,
            mininterval=1,
            delay=self.delay,
            disable=self.total == 1,
        )
        return self

    def __exit__(self, *_error: object) -> None:
        self.bar.close()
