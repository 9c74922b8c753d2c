import pytest
from support.billing import Billing


@pytest.fixture
def shop():
    return Billing()
