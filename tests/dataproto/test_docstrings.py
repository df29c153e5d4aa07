import doctest
import inspect

import dataproto
from dataproto import container


def test_every_public_name_and_method_has_a_docstring():
    named = {name: getattr(dataproto, name) for name in dataproto.__all__}
    for name, owner in list(named.items()):
        for member, value in vars(owner).items() if inspect.isclass(owner) else ():
            is_method = inspect.isroutine(value) or isinstance(value, property)
            if is_method and not member.startswith("_"):
                named[f"{name}.{member}"] = getattr(owner, member)
    assert [name for name, value in named.items() if not value.__doc__] == []


def test_the_containers_examples():
    failed, attempted = doctest.testmod(container)
    assert attempted and not failed
