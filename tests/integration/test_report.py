"""The parts of tools/qualify that need no Slurm. The mail and web servers are the tests' own, on loopback."""

import base64
import email
import email.policy
import json
import socketserver
import ssl
import sys
import threading
import xml.etree.ElementTree as ET
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from xml.sax.saxutils import quoteattr

import pytest
from support import ROOT, free_port, run

sys.path.insert(0, str(ROOT / "tools/qualification"))
import junit
import pairs
import rocm
from trouble import QualifyError

REPORT = f"{ROOT}/tools/qualify report"
GOOD = '<testsuite name="good"><testcase name="one"/></testsuite>'
MIXED = """<?xml version="1.0"?>
<testsuites><testsuite name="first" tests="4">
  <testcase classname="a" name="passes"><system-out>error</system-out></testcase>
  <testcase name="fails"><failure message="1 != 2">trace</failure></testcase>
  <testcase name="breaks"><error>no fixture\nmore</error></testcase>
  <testsuite name="inner"><testcase name="skips"><skipped/></testcase><testcase name="off" status="notrun"/></testsuite>
</testsuite><testsuite name="second"><testcase name="passes"/></testsuite></testsuites>"""
HOSTILE = "x\n::error::forged\nverdict=passed\n.\nBcc: a@b ##[error] | `` <img src=x> [a](b) {{DATE(1)}} @all \u202e é"


def write(name, text):
    Path(name).write_text(text)
    return name


def hostile_file():
    name = quoteattr(HOSTILE)
    return write("h.xml", f"<testsuite name={name}><testcase name={name}><failure/></testcase></testsuite>")


def test_suites_are_merged_and_each_outcome_is_counted():
    write("outputs", "earlier=1\n")
    command = f"{REPORT} {write('a.xml', MIXED)} {write('b.xml', GOOD)} --junit merged.xml"
    text = run(command, status=1, GITHUB_OUTPUT="outputs", GITHUB_STEP_SUMMARY="summary")
    totals = "3 passed, 1 failed, 1 errors, 2 skipped"
    assert text.endswith(f"FAILED: Tutti qualification: {totals}\n")
    assert "Error first: breaks: no fixture\nFailed first: fails: 1 != 2\n" in text
    outputs = f"earlier=1\nverdict=failed\npassed=3\nfailed=1\nerrors=1\nskipped=2\nsummary={totals}\n"
    assert Path("outputs").read_text() == outputs
    assert "| ` first ` | 1 | 1 | 1 | 0 |\n" in Path("summary").read_text()
    assert ET.parse("merged.xml").find("testsuite").attrib["errors"] == "1"
    assert run(f"{REPORT} merged.xml", status=1) == text


@pytest.mark.parametrize(
    "content",
    [None, "", MIXED[:200], "<testsuites/>", "<html/>", '<testsuite errors="1"><testcase name="a"/></testsuite>'],
    ids=["missing", "empty", "cut off", "no cases", "other XML", "declared trouble"],
)
def test_a_bad_file_fails_the_verdict(content):
    if content is not None:
        write("bad.xml", content)
    assert "Suite bad: " in run(f"{REPORT} {write('good.xml', GOOD)} bad.xml", status=1)


def outcomes(suite):
    return [case.outcome for case in junit.read(Path(write("a.xml", suite)))]


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ('status="run" result="completed">', "passed"),
        ('status="PASSED" failures="0" skipped="false" timeout="60"><failures/>', "passed"),
        ("><flakyFailure/><system-out><error/></system-out>", "passed"),
        ('status="FAILED">', "failure"),
        ('Status=" Failure ">', "failure"),
        ('result="fail">', "failure"),
        ('status="failed"><skipped/>', "failure"),
        ('failure="1 != 2">', "failure"),
        ('failures="1">', "failure"),
        ("><Failure/>", "failure"),
        ("><failed/>", "failure"),
        ("><rerunFailure/>", "failure"),
        ("><failures><failure/></failures>", "failure"),
        ('xmlns:x="urn:x" x:status="fail">', "failure"),
        ('status="run" result="interrupted">', "error"),
        ('status="notrun" result="cancelled">', "error"),
        ('status="timed_out">', "error"),
        ('status="SEGFAULT">', "error"),
        ('status="notrun"><skipped message="Unable to find executable"/>', "error"),
        ('status="notrun"><skipped message="SKIP_RETURN_CODE=7"/>', "skipped"),
        ('status="run" result="skipped">', "skipped"),
        ('status="Not Run" result="suppressed">', "skipped"),
        ("><todo/>", "skipped"),
    ],
)
def test_each_spelling_of_an_outcome_is_read(case, outcome):
    assert outcomes(f'<testsuite><testcase name="a" {case}</testcase></testsuite>') == [outcome]


@pytest.mark.parametrize(
    ("root", "suite", "more", "added"),
    [
        ("", 'tests="2"', "", ["error"]),
        ('tests="2"', 'tests="1"', "", ["error"]),
        ("", 'tests="1,000"', "", ["error"]),
        ("", "", '<testsuite tests="3"/>', ["error"]),
        ("", "", '<testcase time="0.000"/>', ["error"]),
        ("", 'failures="1.0"', "", ["failure"]),
        ("", 'Failed="1"', "", ["failure"]),
        ("", 'status="failed"', "", ["failure"]),
        ("", "", "<ERROR/>", ["error"]),
        ("", "", '<group><TestCase name="b"><failure/></TestCase></group>', ["failure"]),
        ("", "", '<testcase name="b"><testcase name="c"><failure/></testcase></testcase>', ["passed", "failure"]),
        ('disabled="1"', "", "", ["skipped"]),
        ('tests="2"', 'tests="2"', '<testsuite tests="1"><testcase name="b"/></testsuite>', ["passed"]),
        ("", 'tests="3"', '<testcase name="b"><flakyFailure/></testcase>', ["passed"]),
        ("", "", '<testsuite name="Root Suite" tests="0"/>', []),
        ('name="pytest tests"', 'tests="4"', "", []),
        ("", 'tests="40" hostname="tbd"', "", []),
    ],
)
def test_a_suite_is_held_to_its_counts_and_its_own_status(root, suite, more, added):
    text = f'<testsuites {root}><testsuite {suite}><testcase name="a"/>{more}</testsuite></testsuites>'
    assert outcomes(text) == ["passed", *added]


def test_cmockas_groups_are_all_read():
    group = '<testsuites>\n<testsuite errors="{}"><testcase name="a"/></testsuite>\n</testsuites>\n'
    assert outcomes(group.format(0) + group.format(1)) == ["passed", "passed", "error"]


def test_real_reports_of_runs_that_ended_early_fail():
    write("CTestTestfile.cmake", "add_test(good true)\nadd_test(unbuilt ./absent)\n")
    run("ctest --output-junit ctest.xml", status=None)
    assert "Error (empty): unbuilt.unbuilt: Unable to find" in run(f"{REPORT} ctest.xml", status=1)
    write("test_early.py", "import pytest\ndef test_a(): pass\ndef test_b(): pytest.exit('', 0)\n")
    run(f"{sys.executable} -m pytest test_early.py --junitxml=pytest.xml")
    assert "1 passed, 0 failed, 1 errors" in run(f"{REPORT} pytest.xml", status=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_another_way_reads_the_same(encoding):
    Path("other.xml").write_text("\n" + MIXED.replace("\n<", "\r\n<"), encoding)
    assert junit.read(Path("other.xml")) == junit.read(Path(write("plain.xml", MIXED)))


def test_skips_pass_unless_forbidden_or_alone():
    skip = write("skip.xml", '<testsuite><testcase name="a"><skipped/></testcase></testsuite>')
    assert "PASSED" in run(f"{REPORT} {write('good.xml', GOOD)} {skip}")
    assert "FAILED" in run(f"{REPORT} good.xml {skip} --no-skips", status=1)
    assert "FAILED" in run(f"{REPORT} {skip}", status=1)


def test_names_stay_text_for_the_runner_and_in_markdown():
    text = run(f"{REPORT} {hostile_file()}", status=1, GITHUB_OUTPUT="outputs", GITHUB_STEP_SUMMARY="summary")
    assert [line.split()[0] for line in text.splitlines()] == ["Suite", "Failed", "FAILED:"]
    assert "##[" not in text and "\u202e" not in text and "é" in text
    assert Path("outputs").read_text().count("verdict=") == 1
    row, finding = (line for line in Path("summary").read_text().splitlines() if "forged" in line)
    assert row.startswith("| ``` x") and row.endswith(" ``` | 0 | 1 | 0 | 0 |") and "[error] \\| ``" in row
    assert finding.startswith("- ``` Failed x") and finding.endswith(" ```") and finding.count("```") == 2


@contextmanager
def serving(server):
    server.received = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield server
        server.shutdown()


class Smtp(socketserver.BaseRequestHandler):
    def handle(self):
        connection = self.secure() if self.server.security == "tls" else self.request
        lines = connection.makefile("rb")
        connection.sendall(b"220 here\r\n")
        while line := lines.readline():
            verb, answer = line.split()[0].upper(), b"250 ok"
            self.server.received.append(line.strip())
            if verb == b"EHLO":
                answer = (
                    b"250-here\r\n" + b"250-STARTTLS\r\n" * (self.server.security == "starttls") + b"250 AUTH PLAIN"
                )
            elif verb == b"DATA":
                connection.sendall(b"354 go on\r\n")
                body = b"".join(each.removeprefix(b".") for each in iter(lines.readline, b".\r\n"))
                self.server.message = email.message_from_bytes(body, policy=email.policy.default)
            elif b"nobody" in line:
                answer = b"550 unknown"
            connection.sendall(
                {b"STARTTLS": b"220 go", b"AUTH": b"235 ok", b"QUIT": b"221 bye"}.get(verb, answer) + b"\r\n"
            )
            if verb == b"STARTTLS":
                connection = self.secure()
                lines = connection.makefile("rb")

    def secure(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("certificate.pem", "key.pem")
        return context.wrap_socket(self.request, server_side=True)


def mail_server(security):
    run(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 "
        "-keyout key.pem -out certificate.pem"
    )
    server = socketserver.TCPServer(("127.0.0.1", 0), Smtp)
    server.security = security
    return serving(server)


def mail_options(server):
    return f"--smtp 127.0.0.1:{server.server_address[1]} --mail-from ci@example.org --mail-to ops@example.org"


@pytest.mark.parametrize("security", ["none", "starttls", "tls"])
def test_mail_carries_the_text(security):
    login = {} if security == "none" else {"QUALIFY_SMTP_USER": "ci", "QUALIFY_SMTP_PASSWORD": "word"}
    with mail_server(security) as server:
        options = f'{mail_options(server)} --smtp-security {security} --title "$TITLE"'
        text = run(f"{REPORT} {hostile_file()} {options}", 1, TITLE=HOSTILE, SSL_CERT_FILE="certificate.pem", **login)
    assert server.message.get_content().replace("\r\n", "\n") == text
    assert server.message["Subject"] == text.splitlines()[-1]
    assert [line for line in server.received if line.startswith(b"rcpt")] == [b"rcpt TO:<ops@example.org>"]
    assert (b"AUTH PLAIN " + base64.b64encode(b"\0ci\0word") in server.received) == bool(login)


@pytest.mark.parametrize(
    ("offered", "options", "warning"),
    [
        ("none", "", "STARTTLS"),
        ("starttls", "", "CERTIFICATE_VERIFY_FAILED"),
        ("none", "--smtp-security none", "a password is not sent"),
    ],
)
def test_a_password_goes_only_to_a_trusted_server(offered, options, warning):
    with mail_server(offered) as server:
        text = run(f"{REPORT} {write('a.xml', GOOD)} {mail_options(server)} {options}", QUALIFY_SMTP_USER="ci")
    assert "warning: the mail was not delivered" in text and warning in text
    assert not any(line.startswith(b"AUTH") for line in server.received)


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(int(self.path.split("/")[1]))
        self.send_header("Location", "/200")
        self.end_headers()


def test_teams_gets_a_card_of_plain_runs():
    with serving(HTTPServer(("127.0.0.1", 0), Webhook)) as server:
        text = run(f"{REPORT} {hostile_file()} --teams env:HOOK", 1, HOOK=f"http://127.0.0.1:{server.server_port}/202")
    blocks = server.received[0]["attachments"][0]["content"]["body"]
    runs = [each for block in blocks for each in block["inlines"]]
    assert {each["type"] for each in blocks + runs} == {"RichTextBlock", "TextRun"}
    assert sorted(each["text"] for each in runs) == sorted(text.replace("{{", "{ {").splitlines())


@pytest.mark.parametrize(("content", "status"), [(GOOD, 0), (MIXED, 1)], ids=["pass", "failure"])
def test_a_failed_notification_is_a_warning_and_leaves_the_verdict(content, status):
    report = f"{REPORT} {write('a.xml', content)}"
    with serving(HTTPServer(("127.0.0.1", 0), Webhook)) as web, mail_server("none") as mail:
        hook = f"http://127.0.0.1:{web.server_port}"
        for options in [
            f"--teams {hook}/500/secret",
            f"--teams {hook}/302/secret",
            f"--teams '{hook}/a secret'",
            f"--teams http://127.0.0.1:{free_port()}/secret",
            "--teams env:UNSET",
            f"{mail_options(mail)} --smtp-security none --mail-to nobody@example.org",
            f"{mail_options(mail)} --smtp 127.0.0.1:{free_port()}",
        ]:
            text = run(f"{report} {options}", status)
            assert text.count("warning: ") == 1 and "secret" not in text, options


@pytest.mark.parametrize("way", ["{} --junit /dev/full", "{} --junit absent/merged.xml", "GITHUB_OUTPUT=/dev/full {}"])
def test_a_file_that_cannot_be_written_is_an_error(way):
    assert "was not written" in run(way.format(f"{REPORT} {write('a.xml', GOOD)}"), status=1)


def test_there_is_no_default_mail_host():
    assert "mail also needs --smtp" in run(f"{REPORT} a.xml --mail-to a@example.org --mail-from b@example.org", 2)


@pytest.mark.parametrize(
    ("prefix", "family", "expected"),
    [
        ("7.1", "gfx942", "rocm-7.1.1"),
        ("7", "gfx942", "rocm-7.1.1"),
        ("6.4", None, "current"),
        ("7.9", "gfx94X-dcgpu", "dist-gfx94X-dcgpu-7.9.0rc10.tar.gz"),
        ("7.10", "gfx942", "dist-gfx94X-dcgpu-7.10.0a20251102.tar.gz"),
        ("7.10.0a202510", "gfx942", "dist-gfx94X-dcgpu-7.10.0a20251030.tar.gz"),
        ("7.9", "gfx1100", "dist-gfx110X-7.9.0a20251001.tgz"),
        ("none", "gfx942", None),
        ("7.10", "gfx950", QualifyError),
        ("7.9", None, QualifyError),
    ],
)
def test_rocm_is_picked_by_channel_and_then_by_age(prefix, family, expected):
    run(
        "mkdir -p release/{rocm-7.1.1/lib,rocm-7.0.2/lib,gcc-7.5.0/lib,current/.info,other} prerelease nightly && "
        "echo 6.4.1-83 >release/current/.info/version && touch release/notes-8.0.txt "
        "release/{rocm-7.1.1/lib/libamdhip64.so,rocm-7.0.2/lib/libamdhip64.so,cmake-7.6.tar.gz} "
        "prerelease/dist-gfx94X-dcgpu-7.9.0rc{2,10}.tar.gz nightly/dist-gfx110X-7.9.0a20251001.tgz "
        "nightly/dist-gfx94X-dcgpu-{7.9.1a20251201,7.10.0a20251030,7.10.0a20251102}.tar.gz"
    )
    places = {channel: [Path(channel)] for channel in rocm.CHANNELS}
    if expected is QualifyError:
        with pytest.raises(QualifyError, match=r"7\.1\.1 for any GPU \(release\)"):
            rocm.pick(places, prefix, family)
    else:
        picked = rocm.pick(places, prefix, family)
        assert (picked and picked.path.name) == expected


@pytest.mark.parametrize("count", [3, 4, 7, 16])
def test_one_slow_node_is_blamed_and_no_other(count):
    nodes = [f"n{i}" for i in range(count)]
    rounds = pairs.schedule(nodes)
    assert all(len({node for pair in each for node in pair}) == 2 * len(each) for each in rounds)
    for culprit in nodes:
        speeds = {pair: 4.0 if culprit in pair else 10.0 for each in rounds for pair in each}
        assert list(pairs.blame({}, speeds, 0.5)) == [culprit]


def test_a_bad_link_blames_no_node():
    speeds = {pair: 10.0 for each in pairs.schedule(list("abcd")) for pair in each}
    link = next(iter(speeds))
    assert pairs.blame({}, speeds | {link: None}, 0.5) == {}
    assert pairs.judge(speeds | {link: None}, 0.5) == {link: "broken"}
