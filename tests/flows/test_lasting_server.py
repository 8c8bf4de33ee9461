"""Without a password, the server of `up` answers neither other web pages nor other users."""

import os
import subprocess
import sys

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support import needs

NOBODY = 65534


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Origin": "http://pages.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "pages.example"}, 403),
        ({"Host": "localhost.pages.example", "Origin": "http://localhost.pages.example"}, 403),
    ],
)
def test_only_its_own_pages_are_answered(prefect_server, headers, status):
    assert httpx.post(f"{prefect_server.api_url}/deployments/filter", headers=headers).status_code == status


def test_another_page_gets_no_socket(prefect_server):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{prefect_server.api_url.replace('http', 'ws')}/events/out", origin="http://pages.example")


def test_another_user_is_refused(prefect_server):
    if os.geteuid():
        needs.missing("root, to act as another user")
    ask = "c.request('GET', '/api/health'); print(c.getresponse().status)"
    address = prefect_server.url.removeprefix("http://")
    script = f"import encodings.idna, http.client, os; os.setuid({NOBODY}); c = http.client.HTTPConnection('{address}')"
    done = subprocess.run([sys.executable, "-c", f"{script}; {ask}"], capture_output=True, text=True, check=True)
    assert done.stdout == "403\n"
