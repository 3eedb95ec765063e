"""What can be checked of the images without building them."""

import os
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import yaml
from packaging.requirements import Requirement

from flashover_operator.api.values import Images, Variant
from tools import cluster_programs, images

ROOT = Path(__file__).parents[2]


def pins(name):
    return dict(line.split("==") for line in (ROOT / f"image/locks/{name}.txt").read_text().splitlines()[1:])


@pytest.mark.parametrize("name", [*images.VARIANTS, "operator"])
def test_each_lock_has_every_dependency_of_its_project(name):
    project = tomllib.loads((ROOT / ("operator" if name == "operator" else "") / "pyproject.toml").read_text())[
        "project"
    ]
    locked = pins(name)
    for wanted in map(Requirement, project["dependencies"]):
        assert wanted.specifier.contains(locked.get(wanted.name, "0")), f"{wanted}: run tools/lock_images.py"
    assert project["version"] == images.VERSION


def test_each_variant_has_only_its_own_toolchain():
    assert set(images.VARIANTS) == set(get_args(Variant))
    assert {"cuda-bindings", "nvidia-cuda-nvrtc-cu12", "triton"} < pins("cuda12").keys()
    assert not [
        name for lock in ("rocm", "cpu", "operator") for name in pins(lock) if "cuda" in name or "nvidia" in name
    ]
    assert "torch" not in pins("operator")


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Programs that only record their arguments, one to a line."""

    def add(name, rest=""):
        (tmp_path / name).write_text(f'#!/bin/sh\n{rest}\nprintf "%s\\n" "$@" "" >> {tmp_path}/calls\n')
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    add.calls = lambda: [call.split("\n") for call in (tmp_path / "calls").read_text().split("\n\n")[:-1]]
    return add


def test_only_serve_is_opened_to_other_machines_and_arguments_stay_whole(fake):
    fake("flashover")
    for arguments in ["serve", "a $b; c", "--host", "::"], ["selftest"]:
        subprocess.run([ROOT / "image/entrypoint", *arguments], check=True)
    assert fake.calls() == [["serve", "--host", "0.0.0.0", "a $b; c", "--host", "::"], ["selftest"]]


def test_a_line_for_vllm_s_image_needs_no_command(fake):
    fake("flashover")
    lines = [["--model", "m", "-tp", "4"], ["org/m"]]
    for arguments in lines:
        subprocess.run([ROOT / "image/entrypoint", *arguments], check=True)
    assert fake.calls() == [["serve", "--host", "0.0.0.0", *arguments] for arguments in lines]


def make(*arguments):
    command = ["make", "-s", *arguments, f"PYTHON={sys.executable}"]
    alone = {"PATH": os.environ["PATH"]}  # `make test ARGS=...` hands its variables down
    return subprocess.run(command, cwd=ROOT, env=alone, capture_output=True, text=True)


def test_images_get_the_names_that_the_chart_looks_for(fake):
    fake("docker")
    assert make("images", "VARIANTS=cpu").returncode == 0
    assert [call[-2] for call in fake.calls()] == [Images().reference(which) for which in ("cpu", "operator")]


@pytest.mark.slow
def test_push_publishes_every_image_and_then_a_chart_that_names_them(fake, tmp_path):
    helm = cluster_programs.ensure(("helm",)) / "helm"
    fake("docker")
    fake("helm", f'[ "$1" = package ] && exec {helm} "$@"\ncp "$2" {tmp_path}/chart.tgz')
    assert make("push", "REGISTRY=example.com:5000/team/", "TAG=nightly").returncode == 0
    with tarfile.open(tmp_path / "chart.tgz") as chart:
        values, about = (yaml.safe_load(chart.extractfile(f"flashover/{name}.yaml")) for name in ("values", "Chart"))
    named = Images(registry=values["image"]["registry"], tag=about["appVersion"])
    *pushed, last = (call[-1] for call in fake.calls() if call[0] == "push")
    assert pushed == [named.reference(which) for which in (*images.VARIANTS, "operator")]
    assert last == "oci://example.com:5000/team/charts"


@pytest.mark.parametrize("builder", ["docker", "podman"])
def test_both_processors_images_are_published_under_the_name_that_the_chart_looks_for(fake, builder):
    fake(builder)
    options = "REGISTRY=example.com", "ARCHITECTURES=amd64 arm64", "PARTS=cuda12 cuda13", f"BUILDER={builder}"
    assert make("push", *options).returncode == 0
    old, new = (Images(registry="example.com").reference(which) for which in ("cuda12", "cuda13"))
    built = [(call[call.index("--platform") + 1], call[-2]) for call in fake.calls() if call[0] == "build"]
    assert built == [("linux/amd64", f"{old}-amd64"), ("linux/amd64", f"{new}-amd64"), ("linux/arm64", f"{new}-arm64")]
    joining = [word.removeprefix("docker://") for call in fake.calls()[-2:] for word in call]
    assert {new, f"{new}-amd64", f"{new}-arm64"} <= set(joining)


@pytest.mark.parametrize("registry", ["", "example.com/Team"])
def test_push_needs_a_registry(registry):
    run = make("push", f"REGISTRY={registry}")
    assert run.returncode and "as in REGISTRY=example.com/team" in run.stderr
