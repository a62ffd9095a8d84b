"""The package as users get it: built by pip, and installed away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

from harness import ROOT


def test_a_wheel_built_from_a_git_url_runs_the_demo_and_disturbs_nothing_else(tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # A repository of the working tree, with only what the images' build is given.
    def unwanted(folder, names):
        if folder == str(ROOT):
            rules = (ROOT / "docker/Dockerfile.dockerignore").read_text().split()
            return [name for name in names if f"!{name}" not in rules]
        return ["lib", "__pycache__"]

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=unwanted)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Snapshot"]:
        run(*git, *arguments)

    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", f"git+file://{source}")
    (wheel,) = tmp_path.glob("rayquota-*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.endswith((".h", ".c"))]

    # Dependencies are borrowed from this environment, by a path that brings none of its hooks.
    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin/python"
    run(*pip, "--python", python, "install", "--no-deps", wheel)
    site = sysconfig.get_path("purelib", vars={"base": environment})
    with open(f"{site}/borrowed.pth", "w") as file:
        file.write(sysconfig.get_path("purelib"))

    assert run(python, "-c", "import rayquota; print(rayquota.__file__)").startswith(site)
    assert "rayquota" not in run(python, "-c", "import sys, ray; print(*sys.modules)")
    assert "Quotas are enforced" in run(
        *(environment / "bin/rayquota", "simulate", environment / "bin/rayquota", "doctor")
    )
    assert "OutOfMemoryError" in run(python, source / "examples/demo.py")
