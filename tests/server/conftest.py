import anthropic
import httpx
import openai
import pytest

from flashover.server.app import Api
from flashover.server.status import Status
from tests.launch.running import SMALL, Server
from tests.server.scripted import Script, listening


@pytest.fixture(scope="session")
def server():
    """`flashover serve demo`, behind a key."""
    with Server(*SMALL, key="key-that-must-not-be-logged") as server:
        yield server.ready()


@pytest.fixture
def status():
    return Status()


@pytest.fixture
def api(status):
    return Api(["toy"], status=status, max_waiting=2)


@pytest.fixture
def url(api):
    with listening(api) as url:
        yield url


@pytest.fixture
def script(api, status):
    script = Script()
    api.open(script.frontend())
    status.finish(warm=False)
    status.watched = float("inf")  # no launcher is here to keep it fresh
    return script


# Without `verify=False`, each client would load the system's certificates, though it speaks plain HTTP.
@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, headers={"Content-Type": "application/json"}, timeout=120, verify=False) as http:
        yield http


# Strict validation checks every answer against the types that the clients generate from the published schemas.
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(verify=False), **STRICT) as client:
        yield client


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(verify=False), **STRICT) as client:
        yield client
