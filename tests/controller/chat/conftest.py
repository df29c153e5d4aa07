import asyncio
import inspect

import pytest

from controller.chat import Gateway


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run each async test on a loop of its own."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        names = inspect.signature(test).parameters
        asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in names}))
        return True


@pytest.fixture(scope="module")
def gateway():
    with Gateway() as shared:
        yield shared
