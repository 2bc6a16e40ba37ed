import pytest

from tests.tb_plugin import serving


@pytest.fixture(scope="module")
def browser():
    with serving.chromium() as browser:
        yield browser
