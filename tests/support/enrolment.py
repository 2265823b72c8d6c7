"""Enrolls nodes on a `LoopbackDeployment`, and runs their bundles."""

import contextlib

from tests.support.loopback_deployment import LoggedProcess


def run_enroll(deployment, *arguments):
    """Return the completed process."""
    return deployment.run_cli(
        "enroll", "--keys", deployment.keyring.directory, "--center", deployment.address, *arguments
    )


def create_node_bundle(deployment, name, *arguments):
    """Return the bundle's directory, moved to another home as if it had been copied to a node."""
    completed = run_enroll(deployment, name, *arguments)
    assert completed.returncode == 0, completed.stderr
    (home := deployment.directory / "home").mkdir(exist_ok=True)
    return (deployment.directory / name).rename(home / name)


@contextlib.contextmanager
def run_process(deployment, name, *command):
    with LoggedProcess(
        list(map(str, command)), deployment.directory / f"{name}.log", env={}, cwd="/"
    ) as process:
        try:
            yield process
        finally:
            process.kill()
