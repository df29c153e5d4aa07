import pytest

from benchmarks import hosts, measuring


@pytest.mark.ray
@pytest.mark.skipif(not hosts.can_make_hosts(), reason="two hosts take root and iproute2")
def test_only_what_is_read_crosses_the_link_between_two_hosts(no_shared_ray, capsys):
    """Bytes are counted and nothing is timed, so this part of the benchmark is a test too."""
    hosts.run()
    printed = capsys.readouterr().out
    assert measuring.missed == [], printed
    assert printed.count("ok    ") == 9
