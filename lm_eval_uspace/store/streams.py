"""Each answer's own random numbers."""

from lm_eval_uspace.files import digest


def stream_seed(seed: int, task: str, item_id: str, sample: int | str = 0) -> int:
    """Names a random stream. Nothing of the batch, the process or the order goes into it."""
    return int(digest([seed, task, item_id, sample])[:15], 16)
