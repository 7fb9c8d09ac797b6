import pytest

from tests.worker.fake_agent import FakeAgent


@pytest.fixture
def agent():
    fake = FakeAgent()
    yield fake
    fake.close()
