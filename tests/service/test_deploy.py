"""The files of deploy/, before the tools that read them."""

import json
import os
import shutil
import socketserver
import struct
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from rnnserve.support.settings import Settings
from tests import optional
from tests.service.api import refused
from tests.service.cluster import DEPLOY, Haproxy, serving

SECRETS = "RNNSERVE_ADMIN_KEY=key\nSTORE_PASSWORD=password\n"
VARIABLES = {f"RNNSERVE_{field.upper()}" for field in Settings.model_fields}


@pytest.fixture
def deploy(tmp_path):
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy")
    (folder / "secrets.env").write_text(SECRETS)
    return folder


def output_of(program, *arguments, **env):
    command = [optional.program(program), *arguments]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("name", ["compose.yaml", "compose.cluster.yaml"])
def test_compose_files(deploy, name):
    files = "--file", deploy / name, "--env-file", deploy / "secrets.env"
    project = json.loads(output_of("docker-compose", *files, "config", "--format", "json"))
    for service in project["services"].values():
        if "build" in service:
            assert set(service["environment"]) <= VARIABLES
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or Path(volume["source"]).is_file()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["1.30", "1.37"])
def test_kubernetes_manifests(deploy, release):
    validator, yaml = optional.module("kubernetes_validate"), optional.module("yaml")
    objects = list(yaml.safe_load_all(output_of("kustomize", "build", deploy)))
    for each in objects:
        validator.validate(each, release, strict=True)

    (secret,) = (each for each in objects if each["kind"] == "Secret")
    pods = {
        o["metadata"]["name"]: o["spec"]["template"]
        for o in objects
        if "template" in o.get("spec", {})
    }
    assert set(pods) == {"proxy", "replica", "store"}
    for pod in pods.values():
        for variable in pod["spec"]["containers"][0]["env"]:
            assert variable["name"] in VARIABLES or not variable["name"].startswith("RNNSERVE_")
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                assert source["name"] == secret["metadata"]["name"]
                assert source["key"] in secret["data"]


@pytest.mark.parametrize(
    "variables",
    [
        {"REPLICA_1": "127.0.0.1:8001", "REPLICA_2": "127.0.0.1:8002"},
        {"REPLICAS": "replica:8000", "NAMESERVER": "127.0.0.1:5353"},
    ],
)
def test_haproxy_has_no_warnings(variables):
    output_of("haproxy", "-c", "-dW", "-f", DEPLOY / "haproxy.cfg", **variables)


class Nameserver(socketserver.BaseRequestHandler):
    """Every name is 127.0.0.1."""

    def handle(self):
        query, link = self.request
        question = query[12 : query.index(0, 12) + 5]
        answer = struct.pack(">HHHIH4B", 0xC00C, 1, 1, 5, 4, 127, 0, 0, 1)
        answers = [answer] * question.endswith(b"\0\1\0\1")  # of type A
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(answers), 0, 0)
        link.sendto(b"".join([header, question, *answers]), self.client_address)


class Replica(BaseHTTPRequestHandler):
    """Ready, but dies on any step."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.server.steps += 1


def test_haproxy_finds_replicas_by_name_and_never_repeats_a_step(tmp_path):
    with (
        serving(socketserver.UDPServer(("127.0.0.1", 0), Nameserver)) as names,
        serving(ThreadingHTTPServer(("127.0.0.1", 0), Replica)) as replica,
        Haproxy(
            tmp_path,
            REPLICAS=f"replica.test:{replica.server_port}",
            NAMESERVER=f"127.0.0.1:{names.server_address[1]}",
        ) as proxy,
    ):
        replica.steps = 0
        refused(httpx.post(f"{proxy.url}/step", trust_env=False), 502, "outcome_unknown")
        assert replica.steps == 1
