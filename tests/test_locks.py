"""`file_lock` admits one holder at a time, although each holder removes the lock file."""

import time
from concurrent.futures import ThreadPoolExecutor

from lm_eval_uspace.utils.files import file_lock


def test_no_update_of_a_shared_file_is_lost(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment(_):
        with file_lock(tmp_path / ".lock"):
            value = int(counter.read_text())
            time.sleep(0.001)  # Lets another holder in, if the lock has a gap.
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment, range(120)))

    assert counter.read_text() == "120"
    assert not (tmp_path / ".lock").exists()
