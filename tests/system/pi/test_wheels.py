import sys

import pytest

from tests.support.compose_project import CHECKOUT, run_command


@pytest.mark.arm
def test_the_images_dependencies_have_aarch64_wheels(tmp_path):
    """For the image's Python, and any C library up to that of its Debian."""
    requirements = run_command(sys.executable, "docker/requirements.py", cwd=CHECKOUT).splitlines()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 42))]
    target = ["--python-version=3.13", *(f"--platform={tag}_aarch64" for tag in tags)]
    pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", tmp_path]
    run_command(*pip, *target, *requirements)
    native = {path.name.partition("-")[0] for path in tmp_path.glob("*aarch64.whl")}
    assert native >= {"msgpack", "numpy", "pyzmq", "scipy"}
