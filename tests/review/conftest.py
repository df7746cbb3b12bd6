import pytest

from tests.support.project import InProcess


@pytest.fixture
def project(project):
    return InProcess(project.root)
