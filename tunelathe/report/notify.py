"""Sends messages to the site's notifiers with Apprise. An address is a secret, so only its variable is ever named."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from tunelathe.errors import InputError
from tunelathe.report.message import Message
from tunelathe.site.model import Site

_LOGGERS_OF_ADDRESSES = ("apprise", "urllib3.connection", "urllib3.connectionpool")
_GOV_SLACK = re.compile(r"https://hooks\.slack-gov\.com/services/(?P<tokens>\w+/\w+/\w+)/?(\?(?P<query>.*))?", re.I)


def send(site: Site, message: Message, link: str | None = None) -> list[str]:
    """Send a message to each notifier that asks for it, and return a notice for each that did not get it."""
    notices = []
    for variable in (variable for variable, outcomes in site.notifiers.items() if message.outcome in outcomes):
        from apprise import Apprise

        try:
            url = notifier_url(variable)
        except InputError as error:
            notices.append(f"No message was sent. {error}")
            continue
        body = "\n".join(filter(None, [message.body, link])).replace("\n", line_break(url))
        with _unlogged():
            if not Apprise(url).notify(body, message.subject):
                notices.append(
                    f"The notifier in {variable} did not take the message. Check that it is up, and its URL."
                )
    return notices


def notifier_url(variable: str) -> str:
    """The address in a variable, as Apprise takes it. A web address that is no known service's is a plain webhook."""
    from apprise import Apprise

    if not (url := os.environ.get(variable, "").strip()):
        raise InputError(f"The site's `notify` names the variable {variable}, which is not set. Set it to the URL.")
    if slack := _GOV_SLACK.fullmatch(url):  # Apprise garbles such an address once it has a query
        url = _with_query(f"slack://{slack['tokens']}/", "&".join(filter(None, [slack["query"], "mode=gov-hook"])))
    with _unlogged():
        try:
            known = Apprise.instantiate(url) is not None
            url = url if known or not url.startswith(("http://", "https://")) else _plain_webhook(url)
            url = _with_query(url, "format=text&image=no")
            if Apprise.instantiate(url) is not None:
                return url
        except ValueError:
            pass
    raise InputError(f"{variable} holds no notifier's address. Set it to a webhook's URL, or to one of Apprise's.")


def line_break(url: str) -> str:
    """What starts a new line at a notifier. Teams reads every text as Markdown, where one newline is a space."""
    from apprise import Apprise
    from apprise.plugins.workflows import NotifyWorkflows

    with _unlogged():
        return "\n\n" if isinstance(Apprise.instantiate(url), NotifyWorkflows) else "\n"


def _with_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}"


def _plain_webhook(url: str) -> str:
    """Apprise's address for posting JSON to a URL. The body goes under `text`, where Slack's look-alikes read it."""
    parts = urlsplit(url)
    query = [(f"-{name}", value) for name, value in parse_qsl(parts.query, keep_blank_values=True)]
    settings = urlencode([*query, (":message", "text")], safe=":", quote_via=quote)
    return f"{parts.scheme.replace('http', 'json')}://{parts.netloc}{parts.path}?{settings}"


@contextmanager
def _unlogged() -> Iterator[None]:
    def refuse(_: logging.LogRecord) -> bool:
        return False

    with ExitStack() as filters:
        for logger in map(logging.getLogger, _LOGGERS_OF_ADDRESSES):
            logger.addFilter(refuse)
            filters.callback(logger.removeFilter, refuse)
        yield
