import httpx
import pytest

from tests.launch.running import SMALL, Server
from tools import measure_vision


def answering(*statuses):
    """None stands for a refused connection."""
    left = list(statuses)

    def answer(request):
        if (status := left.pop(0)) is None:
            raise httpx.ConnectError("refused")
        return httpx.Response(status)

    return httpx.Client(base_url="http://127.0.0.1", transport=httpx.MockTransport(answer)), left


def test_it_waits_while_the_server_starts_and_loads():
    client, left = answering(None, 503, 200, 200)
    measure_vision.wait_for(client)
    assert left == [200]


def test_it_ends_with_a_server_that_fails_to_load():
    with pytest.raises(SystemExit, match="ended before it was ready"):
        measure_vision.wait_for(answering(503, None)[0])


@pytest.mark.slow
def test_it_gives_every_figure_for_the_demo(monkeypatch, capsys):
    words = measure_vision.words
    monkeypatch.setattr(measure_vision, "REPEATS", 1)
    monkeypatch.setattr(measure_vision, "words", lambda count: words(min(count, 60)))
    with Server(*SMALL) as server:
        measure_vision.main(server.ready().url)
        rows = capsys.readouterr().out.splitlines()[2:]
    assert len(set(rows)) == 14 and all(row.endswith(" ms |") for row in rows)
