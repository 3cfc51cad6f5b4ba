import pytest

from tests.models.helpers import save_bert
from tests.train.helpers import finished


@pytest.fixture(scope="session")
def pretrained(small_job):
    """The folder of a tiny run of that recipe."""
    return lambda recipe: (
        finished(small_job(f"pretrained-{recipe}", f"recipe={recipe}", "train.patience=0"))[0].folder.name
    )


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A tiny model of a kind that is not ours."""
    return str(save_bert(tmp_path_factory.mktemp("bert")))
