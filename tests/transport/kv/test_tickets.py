import base64
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ekiden_transport.errors import InvalidRequestError, StartupError
from ekiden_transport.kv.tickets import Peer, Ticket, check_ticket, open_ticket, sign_ticket
from ekiden_transport.net.keys import Key, create_key, read_key
from ekiden_transport.protocol.cache_key import CacheKey
from tests.support.engines import request

KEYS = {"host": Key(b"here"), "cluster": Key(b"shared")}
REQUEST = request("r", range(10))
DIGEST = CacheKey.of(REQUEST).prefix_digest(range(8))
TICKET = Ticket("lease", "id", 0, 8, DIGEST, {"weights": "a"}, {"host": "ipc://a", "cluster": "tcp://b"})
TEXT = sign_ticket(TICKET, KEYS)


def test_the_nearest_shared_key_chooses_the_address():
    assert open_ticket(TEXT, "lease", KEYS) == (TICKET, Peer("host", "ipc://a"))
    assert open_ticket(TEXT, "lease", KEYS | {"host": Key(b"elsewhere")})[1] == Peer("cluster", "tcp://b")
    with pytest.raises(InvalidRequestError, match="--cluster-key"):
        open_ticket(TEXT, "lease", {"host": Key(b"elsewhere"), "cluster": Key(b"another")})
    with pytest.raises(InvalidRequestError, match="meant for kv_transfer_params"):
        open_ticket(TEXT, "reservation", KEYS)


@given(st.integers(0, TEXT.index(".") - 1), st.text(st.characters(), max_size=3), st.booleans())
def test_an_altered_ticket_is_refused(at, inserted, keeps_rest):
    if (text := TEXT[:at] + inserted + TEXT[at + 1 :] * keeps_rest) != TEXT:
        with pytest.raises(InvalidRequestError, match="not issued"):
            open_ticket(text, "lease", KEYS)


@pytest.mark.parametrize(
    "other", [request("r", range(1, 11)), request("r", range(8)), request("r", range(10), cache_salt="s")]
)
def test_a_ticket_fits_only_its_prefix(other):
    check_ticket(TICKET, request("any", [*range(8), 99]), {"weights": "a"})
    with pytest.raises(InvalidRequestError, match="another prompt"):
        check_ticket(TICKET, other, {"weights": "a"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_is_private_never_replaced_and_survives_an_editor(tmp_path, encoding):
    create_key(path := tmp_path / "key")
    key = read_key(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(FileExistsError):
        create_key(path)
    path.write_text(f" {path.read_text()}\n", encoding=encoding, newline="\r\n")
    assert read_key(path) == key


def test_the_first_key_format_is_read_and_other_files_are_not(tmp_path):
    (path := tmp_path / "key").write_text("ekiden-key-1:" + "0f" * 32)
    assert read_key(path) == Key(b"\x0f" * 32)
    path.write_text("ekiden-key-1:0f")
    with pytest.raises(StartupError, match="not a key"):
        read_key(path)


@given(st.binary(max_size=80), st.booleans())
def test_arbitrary_bytes_are_no_ticket_even_when_signed(data, is_signed):
    body = base64.urlsafe_b64encode(data)
    signed = (body + b"." + KEYS["host"].sign(body).hex().encode()).decode()
    with pytest.raises(InvalidRequestError):
        open_ticket(signed if is_signed else data.decode(errors="surrogateescape"), "lease", KEYS)
