import pytest
from machines import machines
from sites import NAMES, write_tables
from workers import WorkedSites


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return write_tables(tmp_path_factory.mktemp("tables") / "all")


@pytest.fixture(scope="module")
def federation(tmp_path_factory, tables):
    """Real processes, which the tests of one file share."""
    data = {name: tables / f"{name}.csv" for name in NAMES}
    with machines(tmp_path_factory.mktemp("hosts"), data) as federation:
        federation.wait_for_the_server()
        yield federation


@pytest.fixture
def worked(sites):
    """Like `sites`, behind their workers."""
    return WorkedSites(sites.folder)
