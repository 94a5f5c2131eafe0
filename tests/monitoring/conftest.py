import pytest

from tests.support.crashing import without_pictures


@pytest.fixture(autouse=True)
def _quick_jobs():
    with without_pictures():
        yield
