"""Each way to install CISM gives a server that works away from the checkout. `make test-install`."""

import os
import re
import subprocess
import venv
import zipfile
from pathlib import Path
from urllib.request import urlopen

import pytest
from openai import OpenAI

ROOT = Path(__file__).parent.parent.parent


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


def test_the_wheel_carries_its_own_openmp():
    wheel = built("*manylinux*.whl")
    assert any(re.match(r"cism\.libs/lib(g)?omp", name) for name in zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_serves_a_model_and_the_console(source, tmp_path, smollm2):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    requirement = {"wheel": built("*.whl"), "sdist": built("*.tar.gz"), "git": f"git+{ROOT.as_uri()}"}[source]
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    compiler = {"CC": "false"} if source == "wheel" else {}
    subprocess.run(
        [programs / "pip", "install", "-q", requirement], cwd=tmp_path, env=env | compiler, check=True
    )

    command = [programs / "cism", "serve", smollm2, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(
                found[1] for line in server.stderr if (found := re.search(r"Serving on (\S+)\. ", line))
            )
            with OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                reply = client.completions.create(
                    model=smollm2, prompt="The capital of France is", max_tokens=2
                )
            assert "Paris" in reply.choices[0].text
            page = urlopen(url).read().decode()
            (script,) = re.findall(r'<script[^>]* src="([^"]+)"', page)
            assert b"import" in urlopen(f"{url}/{script.lstrip('/')}").read()
        finally:
            server.terminate()
