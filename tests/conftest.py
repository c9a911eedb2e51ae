import gc
import logging
import os
import tempfile

import pytest

# Set before any library reads them. Subprocesses inherit them.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
CACHE = tempfile.TemporaryDirectory()
os.environ["USPACE_CACHE_DIR"] = CACHE.name
os.environ.pop("USPACE_DATA_DIR", None)
os.environ.pop("USPACE_SCORES", None)


def pytest_collection_finish():
    """Each unloaded model collects garbage, which would walk all that the libraries imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def messages_reach_caplog():
    logger = logging.getLogger("lm_eval_uspace")
    logger.handlers, logger.propagate = [logging.NullHandler()], True


@pytest.fixture(autouse=True)
def users_scores_end_with_their_test():
    yield
    from lm_eval_uspace.scores.registry import SCORES
    from lm_eval_uspace.scores.user_formula import UserFormula

    for name, score in list(SCORES.items()):
        if isinstance(getattr(score, "formula", None), UserFormula):
            del SCORES[name]


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """The folder of a model that thinks, answers, and now and then fails in each known way."""
    import tiny

    return tiny.save(tiny.scripted_thinker(), tmp_path_factory.mktemp("models") / "thinker")


@pytest.fixture(scope="session")
def random_thinker(tmp_path_factory):
    import tiny

    return tiny.save(tiny.random_model(), tmp_path_factory.mktemp("models") / "random")
