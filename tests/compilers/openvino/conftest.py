import pytest
from compilers.openvino.plainly import in_float32


@pytest.fixture(autouse=True)
def float32_by_default():
    with in_float32():
        yield
