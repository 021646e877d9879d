"""The files of deploy/, before the tools that read them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rnnserve.support.settings import Settings
from tests import optional
from tests.service.cluster import DEPLOY

SECRETS = "RNNSERVE_ADMIN_KEY=key\nSTORE_PASSWORD=password\n"
VARIABLES = {f"RNNSERVE_{field.upper()}" for field in Settings.model_fields}
SHUTDOWN_TIMEOUT = Settings.model_fields["shutdown_timeout"].default
PROXY_FILES = {path.name for path in DEPLOY.glob("haproxy.*")}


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
    if "proxy" in project["services"]:
        mounted = {
            Path(volume["target"]).name for volume in project["services"]["proxy"]["volumes"]
        }
        assert mounted == PROXY_FILES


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

    assert PROXY_FILES in [set(o["data"]) for o in objects if o["kind"] == "ConfigMap"]
    for name in "proxy", "replica":
        spec = pods[name]["spec"]
        pause = spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert spec["terminationGracePeriodSeconds"] > pause + SHUTDOWN_TIMEOUT


@pytest.mark.parametrize(
    "variables",
    [
        {"REPLICA_1": "127.0.0.1:8001", "REPLICA_2": "127.0.0.1:8002"},
        {"REPLICAS": "replica:8000", "NAMESERVER": "127.0.0.1:5353"},
    ],
)
def test_haproxy_has_no_warnings(variables):
    output_of("haproxy", "-c", "-dW", "-f", DEPLOY / "haproxy.cfg", **variables)


def stop_seconds(text):
    return int(re.search(r"(?:stop_grace_period:|--stop-timeout) (\d+)", text)[1])


@pytest.mark.parametrize("path", ["compose.yaml", "compose.cluster.yaml", "../docs/deployment.md"])
def test_docker_waits_for_a_server_to_stop(path):
    assert stop_seconds((DEPLOY / path).read_text()) > SHUTDOWN_TIMEOUT
