"""`rayquota doctor` passes where quotas are enforced, and otherwise names the cure."""

import os
import subprocess

import pytest
from harness import GiB, compile_c

from rayquota.doctor.driver import Driver


@pytest.mark.parametrize(
    "options", [{}, {"nvml_pids": "host"}, {"driver_version": 12020}, {"cuda_order": [1, 0]}]
)
def test_every_family_is_proved_on_every_card(simulate, options):
    node = simulate(context_cost=300 << 20, **options)
    done = node.cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    for family in Driver.FAMILIES:
        assert done.stdout.count(f"ok   {family:<10} refused at the limit") == 2
    assert ("estimated" in done.stdout) == ("nvml_pids" in options)
    assert "simulated: this proves nothing" in done.stdout
    assert node.status()["quotas"] == []


def failure(done):
    assert done.returncode == 1, done.stdout + done.stderr
    assert done.stdout.count("FAIL") == done.stdout.count("       cure ") > 0
    return done.stdout


def test_a_driver_that_takes_more_than_it_is_asked_for_fails(simulate, tmp_path):
    node = simulate("1x16GiB")
    source = """
        #include <dlfcn.h>
        #include <stddef.h>
        int cuMemAlloc_v2(void *address, size_t size) {
            void *(*lookup)(void *, const char *) = dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym");
            int (*real)(void *, size_t) = lookup(RTLD_NEXT, "cuMemAlloc_v2");
            return real(address, size + (128 << 20));
        }
    """
    # The simulated driver under another soname, so that the greedy one can stand in front of it.
    real, driver = tmp_path / "libreal.so.1", node.simulator.directory / "lib/libcuda.so.1"
    real.write_bytes(driver.read_bytes().replace(b"libcuda.so.1\0", b"libreal.so.1\0"))
    compile_c(source, tmp_path / "libcuda.so.1", "-shared", "-Wl,--no-as-needed", real)
    node.environ["LD_LIBRARY_PATH"] = f"{tmp_path}:{node.environ['LD_LIBRARY_PATH']}"
    output = failure(node.cli("doctor"))
    assert "FAIL plain" in output
    assert output.count("FAIL") == 1


def test_a_card_with_no_room_an_unusable_ledger_and_mig_fail_with_a_cure(simulate):
    node = simulate()
    node.member(16 * GiB)
    output = failure(node.cli("doctor"))
    assert "FAIL room" in output
    assert output.count("ok   plain") == 1

    node.environ["RAYQUOTA_DIR"] = "/etc/passwd"
    assert "cure       set RAYQUOTA_DIR" in failure(node.cli("doctor"))
    assert "MIG" in failure(simulate(mig=True).cli("doctor"))


def test_a_machine_with_no_card_is_never_simulated_unasked(tmp_path):
    environ = {**os.environ, "RAYQUOTA_DIR": str(tmp_path)}
    done = subprocess.run(["rayquota", "doctor"], env=environ, capture_output=True, text=True)
    assert "Simulated" not in done.stdout
    assert "card 0" in done.stdout or (done.returncode, "no card" in done.stderr) == (1, True)
