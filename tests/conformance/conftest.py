import pytest

pytest.register_assert_rewrite("tests.conformance.harness")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)
