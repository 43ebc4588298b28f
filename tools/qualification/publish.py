"""Sends a summary wherever it is wanted. A file that cannot be written is an error, and a lost message a warning."""

from __future__ import annotations

import argparse
import http.client
import json
import os
import smtplib
import ssl
import urllib.request
from collections.abc import Callable
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from pathlib import Path
from urllib.parse import urlsplit

import junit
from summary import Summary
from trouble import QualifyError, say

SECONDS = 20
SMTP_PORTS = {"starttls": 587, "tls": 465, "none": 25}

Delivery = tuple[object, str, Callable[[], None]]  # whether it is wanted, what it is, and how


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reporting").add_argument
    add("--title", default="Tutti qualification")
    add("--no-skips", action="store_true", help="let a skipped test fail the verdict")
    add("--junit", type=Path, metavar="FILE", help="also write the merged JUnit XML")
    add("--smtp", metavar="HOST[:PORT]", help="mail it; QUALIFY_SMTP_USER and QUALIFY_SMTP_PASSWORD log in")
    add("--smtp-security", choices=SMTP_PORTS, default="starttls", help="default: %(default)s")
    add("--mail-from", metavar="ADDRESS")
    add("--mail-to", metavar="ADDRESS", action="append", help="may be given again")
    add("--teams", metavar="URL", help="post it to this webhook; env:NAME takes the URL from a variable")


def check_options(options: argparse.Namespace) -> None:
    given = {"--smtp": options.smtp, "--mail-from": options.mail_from, "--mail-to": options.mail_to}
    if any(given.values()) and not all(given.values()):
        raise QualifyError(f"mail also needs {' and '.join(name for name, value in given.items() if not value)}")


def _mail(summary: Summary, options: argparse.Namespace) -> None:
    message = EmailMessage()
    # A header would decode this in the title.
    message["Subject"] = summary.headline.replace("=?", "= ?")
    message["From"], message["To"] = options.mail_from, ", ".join(options.mail_to)
    message["Date"], message["Message-ID"] = formatdate(), make_msgid(domain=os.uname().nodename)
    message.set_content(summary.as_text(), cte="quoted-printable")
    server, security, user = urlsplit(f"//{options.smtp}"), options.smtp_security, os.environ.get("QUALIFY_SMTP_USER")
    if not server.hostname:
        raise QualifyError(f"--smtp {options.smtp} names no host")
    if user and security == "none":
        raise QualifyError("a password is not sent with --smtp-security none")
    where = (server.hostname, server.port or SMTP_PORTS[security], os.uname().nodename)
    with (
        smtplib.SMTP_SSL(*where, timeout=SECONDS, context=ssl.create_default_context())
        if security == "tls"
        else smtplib.SMTP(*where, timeout=SECONDS)
    ) as connection:
        if security == "starttls":
            connection.starttls(context=ssl.create_default_context())
        if user:
            connection.login(user, os.environ.get("QUALIFY_SMTP_PASSWORD", ""))
        if refused := connection.send_message(message):
            raise QualifyError(f"the server refused {', '.join(refused)}")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would lose its body, and look delivered."""

    def redirect_request(self, *details: object, **more: object) -> None:
        return None


def _post(summary: Summary, given: str) -> None:
    """The URL is a secret, so no message shows it."""
    url = os.environ.get(given.removeprefix("env:"), "").strip() if given.startswith("env:") else given
    if urlsplit(url).scheme not in ("http", "https"):
        raise QualifyError(f"{given if given.startswith('env:') else '--teams'} gives no http or https URL")
    body = json.dumps(summary.as_card(), ensure_ascii=False).encode()
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json; charset=utf-8"})
        urllib.request.build_opener(_NoRedirects).open(request, timeout=SECONDS).close()
    except (ValueError, http.client.InvalidURL):
        raise QualifyError("the URL is malformed") from None


def _append(path: str, text: str) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(text)


def _deliver(deliveries: list[Delivery], complaint: str) -> bool:
    is_delivered = True
    for wanted, what, deliver in deliveries:
        try:
            if wanted:
                deliver()
        except Exception as error:  # whatever a server or a library comes up with
            say(complaint.format(what, error))
            is_delivered = False
    return is_delivered


def publish(cases: list[junit.Case], options: argparse.Namespace) -> bool:
    """Gives whether it passed, and every file was written."""
    summary = Summary(options.title, cases, not options.no_skips)
    print(summary.as_text(), end="", flush=True)
    step_summary, outputs = os.environ.get("GITHUB_STEP_SUMMARY", ""), os.environ.get("GITHUB_OUTPUT", "")
    files: list[Delivery] = [
        (options.junit, "the merged JUnit file", lambda: junit.write(options.junit, cases)),
        (step_summary, "GITHUB_STEP_SUMMARY", lambda: _append(step_summary, summary.as_markdown())),
        (outputs, "GITHUB_OUTPUT", lambda: _append(outputs, summary.as_outputs())),
    ]
    messages: list[Delivery] = [
        (options.smtp, "the mail", lambda: _mail(summary, options)),
        (options.teams is not None, "the post to Teams", lambda: _post(summary, options.teams)),
    ]
    is_written = _deliver(files, "error: {} was not written: {}")
    _deliver(messages, "warning: {} was not delivered: {}")
    return summary.passed and is_written
