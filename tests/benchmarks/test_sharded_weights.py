import pytest

from benchmarks import hosts, measuring, sharded_weights


@pytest.mark.ray
@pytest.mark.skipif(not hosts.can_make_hosts(), reason="two hosts take root and iproute2")
def test_a_model_larger_than_the_store_loads_and_only_needed_bytes_cross(no_shared_ray, capsys):
    """Bytes are counted and nothing is timed, so this part of the benchmark is a test too."""
    sharded_weights.between_hosts()
    printed = capsys.readouterr().out
    assert measuring.missed == [], printed
    assert printed.count("ok    ") == 2
