import pickle
import random
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import msgspec
import pytest
import zmq

from flashover.comm.world import _route
from flashover.spec.errors import EngineError, SettingsError
from flashover.spec.settings import NodeSettings
from flashover.wire.health import SILENCE
from flashover.wire.link import Join, LeaderLink, MemberLink, Secret, Stop, Welcome
from flashover.wire.startup import Failure, Progress
from tests.launch.running import eventually, free_port

TERMS = {"version": "1", "--dtype": "auto"}


class Rig:
    """Ends on loopback. Time passes for them only when a test says so."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.now = folder, stack, 0
        self.nodes = NodeSettings(2, 0, "127.0.0.1", free_port(), "unread")

    def secret(self, text="s" * 32):
        (self.folder / "secret").write_text(text)
        return Secret(str(self.folder / "secret"))

    def _own(self, end):
        self.stack.callback(end.close, Stop())
        return end

    def leader(self):
        return self._own(LeaderLink(self.nodes, self.secret(), TERMS))

    def member(self, terms=TERMS, secret="s" * 32 + "\n"):
        return self._own(MemberLink(self.nodes, self.secret(secret), Join(1, terms, [])))

    def join(self, leader, member):
        """Return the first thing that either end hears."""

        def hear():
            self.now += 1
            member.tend(self.now)
            return leader.receive() or member.receive()

        return eventually(hear)


@pytest.fixture
def rig(tmp_path):
    with ExitStack() as stack:
        yield Rig(tmp_path, stack)


def test_a_node_may_start_first_and_messages_go_both_ways(rig):
    member = rig.member()
    member.tend(0)
    leader = rig.leader()
    assert rig.join(leader, member) == Join(1, TERMS, [])
    leader.send(Welcome([1, 2]))
    member.send(Progress("a", 1, 2))
    assert (eventually(member.receive), eventually(leader.receive)) == (Welcome([1, 2]), Progress("a", 1, 2))
    leader.close(Failure("EngineError", "why"))
    assert eventually(member.receive) == Failure("EngineError", "why")


def test_a_node_s_last_words_outlast_its_connection(rig):
    leader, member = rig.leader(), rig.member()
    rig.join(leader, member)
    member.close(Failure("EngineError", "why"))
    leader.tend(0)
    assert eventually(leader.receive) == Failure("EngineError", "why")


@pytest.mark.slow
def test_closing_ends_though_the_peer_leaves_at_the_same_moment(rig):
    """ZeroMQ gives a broken connection the linger that its listener had at `bind`. With none, such a close could
    wait for ever."""
    secret, rng = rig.secret(), random.Random(0)

    def race():
        for _ in range(100):
            nodes = replace(rig.nodes, master_port=free_port())
            leader, member = LeaderLink(nodes, secret, TERMS), MemberLink(nodes, secret, Join(1, TERMS, []))
            lingers.add(leader.socket.linger)
            member.send(Join(1, TERMS, []))
            assert leader.socket.poll(120_000) and leader.receive()
            leaving = threading.Thread(target=member.close, args=(Stop(),))
            leaving.start()
            time.sleep(rng.random() / 2000)
            leader.close(Stop())
            leaving.join()
        finished.set()

    finished, lingers = threading.Event(), set()
    threading.Thread(target=race, daemon=True).start()
    assert finished.wait(300)
    assert min(lingers) >= 0


def test_silence_ends_both_sides(rig):
    leader, member = rig.leader(), rig.member()
    rig.join(leader, member)
    leader.send(Welcome([]))
    eventually(member.receive)
    for end, now, other in (leader, 0, 1), (member, rig.now, 0):
        end.tend(now + SILENCE - 1)
        with pytest.raises(EngineError, match=f"Nothing has come from node {other}"):
            end.tend(now + SILENCE + 1)


def test_every_difference_is_named(rig):
    with pytest.raises(SettingsError, match="its version is 2, and node 0's is 1; its --dtype is half, and"):
        rig.join(rig.leader(), rig.member({"version": "2", "--dtype": "half"}))


def test_a_second_claim_to_a_place_is_refused_alone(rig):
    leader, first = rig.leader(), rig.member()
    rig.join(leader, first)
    assert "its place is taken" in rig.join(leader, rig.member({"version": "2"})).message
    first.send(Progress("a", 1, 2))
    assert eventually(leader.receive) == Progress("a", 1, 2)


@pytest.mark.slow
def test_another_secret_is_refused_and_both_sides_say_so(rig, caplog):
    leader = rig.leader()
    with pytest.raises(SettingsError, match="refused this node's link secret"):
        rig.join(leader, rig.member(secret="t" * 32))
    eventually(lambda: leader.tend(0) or "lacks this node's link secret" in caplog.text)
    assert rig.join(leader, rig.member()).node == 1


def test_nothing_is_accepted_without_the_secret(rig):
    leader, join = rig.leader(), msgspec.msgpack.encode(Join(1, {}, []))
    address = rig.nodes.master_addr, rig.nodes.master_port
    for data in b"GET / HTTP/1.1\r\n\r\n", pickle.dumps(TERMS), b"\xff" * 4096, random.Random(0).randbytes(4096):
        with socket.create_connection(address) as stranger, suppress(ConnectionError):
            stranger.sendall(data)
    with zmq.Context.instance().socket(zmq.DEALER) as plain, zmq.Context.instance().socket(zmq.DEALER) as curved:
        curved.curve_serverkey = zmq.curve_public(rig.secret().key)
        curved.curve_publickey, curved.curve_secretkey = zmq.curve_keypair()
        for stranger in plain, curved:
            stranger.linger = 0
            stranger.connect("tcp://{}:{}".format(*address))
            for frames in [join], [b"t" * 32, join], [b"", b"", join]:
                stranger.send_multipart(frames)
        for _ in range(3):  # the three that got through CURVE
            assert leader.socket.poll(120_000)
            assert leader.receive() is None
        time.sleep(0.1)
        assert not leader.socket.poll(0)
    assert rig.join(leader, rig.member()) == Join(1, TERMS, [])


def test_a_bad_secret_file_or_a_busy_port_is_refused(rig):
    with pytest.raises(SettingsError, match="cannot be read"):
        Secret(str(rig.folder / "missing"))
    with pytest.raises(SettingsError, match="shorter than 16"):
        rig.secret("short\n")
    rig.leader()
    with pytest.raises(SettingsError, match=r"Cannot listen on 127\.0\.0\.1"):
        rig.leader()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize("own, others", [("::1", "::1"), ("node-0", "::1"), ("node-0", "127.0.0.1")])
def test_nodes_meet_over_either_family(rig, own, others):
    rig.nodes = replace(rig.nodes, master_addr=own)
    leader = rig.leader()
    rig.nodes = replace(rig.nodes, master_addr=others)
    assert rig.join(leader, rig.member()) == Join(1, TERMS, [])
    assert leader.addresses == {1: others} and _route(others) == "lo"
