import socket

import pytest

from ekiden._launch.hosting import bind


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_every_address_of_ipv6_takes_ipv4_too():
    with bind("::", 0) as listening:
        socket.create_connection(("127.0.0.1", listening.getsockname()[1])).close()
