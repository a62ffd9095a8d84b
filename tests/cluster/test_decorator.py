"""`@rayquota.remote` and `rayquota.options`, on one node with two cards."""

import asyncio
import multiprocessing
import os
import signal
import threading

import pytest
import ray
from cluster import tenants
from cluster.helpers import (
    IMPORTS,
    Limited,
    Plain,
    cards,
    get,
    python,
    quotas,
    reserved,
    run,
    until_idle,
)
from cluster.tenants import GiB
from harness import eventually
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import rayquota
from rayquota import table


@pytest.fixture(scope="module")
def cluster():
    with rayquota.testing.cluster(gpus="2x48GiB", env=IMPORTS) as started:
        yield started


def test_an_async_actor_keeps_its_options_and_environment(keep):
    @rayquota.remote(gpu_memory="2GiB", num_cpus=2, runtime_env={"env_vars": {"A": "a", "B": "a"}})
    class Async:
        async def describe(self):
            await asyncio.sleep(0)
            resources = ray.get_runtime_context().get_assigned_resources()
            return tenants.total(), resources, os.environ["A"] + os.environ["B"]

    actor = keep(Async.options(gpu_memory="12GiB", runtime_env={"env_vars": {"B": "b"}}).remote())
    assert isinstance(actor, ray.actor.ActorHandle)
    size, resources, variables = get(actor.describe.remote())
    assert (size, resources["CPU"], resources["GPU"], variables) == (12 * GiB, 2, 0.25, "ab")


def test_a_threaded_actor_has_one_quota(keep):
    @rayquota.remote(gpu_memory="4GiB", max_concurrency=4)
    class Threaded:
        def __init__(self):
            self.together = threading.Barrier(4)

        def take(self):
            self.together.wait()
            return tenants.take(GiB)

    actor = keep(Threaded.remote())
    assert sorted(get([actor.take.remote() for _ in range(4)])) == [False, True, True, True]


def test_a_restarted_actor_is_limited_afresh(keep):
    actor = keep(Limited.options(gpu_memory="40GiB", max_restarts=1, max_task_retries=-1).remote())
    assert run(actor, tenants.take, 39 * GiB)
    before = run(actor, os.getpid)
    os.kill(before, signal.SIGKILL)
    assert run(actor, tenants.take, 39 * GiB) and not run(actor, tenants.take, GiB)
    assert [[member["pid"] for member in quota["members"]] for quota in quotas()] == [
        [run(actor, os.getpid)]
    ]


def test_get_if_exists_reserves_once_and_a_taken_name_reserves_nothing(keep):
    named = Limited.options(name="cost $HOME", get_if_exists=True)
    assert keep(named.remote()) == named.remote()
    for _ in range(200):  # Ray loses a bundle that is removed in the instant that it places it.
        with pytest.raises(ValueError, match="already taken"):
            Limited.options(name="cost $HOME").remote()
    assert len(reserved()) == 1
    assert run(named.remote(), rayquota.usage)["name"] == "cost $HOME"


def test_a_detached_actor_outlives_its_job_and_its_reservation_ends_with_it(keep):
    python(
        "-c",
        "from cluster.helpers import *\n"
        "Limited.options(name='kept', namespace='n', lifetime='detached').remote()\n"
        "run(Limited.remote(), int)",
    )
    eventually(lambda: len(reserved()) == 1)
    assert run(keep(ray.get_actor("kept", "n")), tenants.total) == 4 * GiB


def test_the_reservation_is_returned_however_the_actor_ends(keep):
    @rayquota.remote(gpu_memory="1GiB")
    class Broken:
        def __init__(self):
            raise KeyError("broken")

    def create_and_keep():
        tenants.child = Limited.remote()
        return run(tenants.child, int)

    broken, dropped, exited = Broken.remote(), Limited.remote(), Limited.remote()
    never_started = Limited.options(num_cpus=1000).remote()
    creator = keep(Plain.remote())
    with pytest.raises(ray.exceptions.RayActorError, match="broken"):
        get(broken.__ray_ready__.remote())
    run(dropped, int)
    run(creator, create_and_keep)

    del dropped
    exited.run.remote(ray.actor.exit_actor)
    ray.kill(never_started)
    os.kill(run(creator, os.getpid), signal.SIGKILL)
    until_idle()


def test_an_actor_waits_for_room_and_then_for_the_last_holder_to_exit(keep):
    big = Limited.options(gpu_memory="30GiB")
    first, second = keep(big.remote()), keep(big.remote())
    assert run(first, tenants.take, 29 * GiB) and run(second, tenants.take, 29 * GiB)
    third = keep(big.remote())
    call = third.run.remote(tenants.take, 29 * GiB)
    assert not ray.wait([call], timeout=0.5)[0]
    ray.kill(first)
    assert get(call)


def test_a_callers_own_strategy_is_used_as_given(keep):
    theirs = ray.util.placement_group([{"CPU": 1, "GPU": 0.5}])
    strategy = PlacementGroupSchedulingStrategy(theirs)
    actor = keep(Limited.options(scheduling_strategy=strategy).remote())
    assert run(actor, ray.util.get_current_placement_group) == theirs
    assert run(actor, tenants.total) == 4 * GiB
    assert len(reserved()) == 1
    ray.util.remove_placement_group(theirs)


def test_one_dict_makes_a_quota_for_each_actor(keep):
    options = rayquota.options("3GiB", num_cpus=0, runtime_env={"env_vars": {"A": "a"}})
    actors = [keep(Plain.options(**options).remote()), keep(Limited.options(**options).remote())]
    assert all(run(actor, tenants.take, 2 * GiB) for actor in actors)
    assert [quota["cards"][0]["limit"] for quota in quotas()] == [3 * GiB, 3 * GiB]
    assert run(actors[0], os.getenv, "A") == "a"


def test_children_do_not_inherit_the_limit(keep):
    options = rayquota.options("24GiB")

    def children():
        # The plain actor asks for exactly its parent's fraction. The twin has its parent's dict.
        plain, twin = Plain.options(num_gpus=0.5).remote(), Plain.options(**options).remote()
        task = ray.remote(runtime_env={"env_vars": {"A": "a"}})(
            lambda: (tenants.limits(), os.environ["A"])
        ).remote()
        return run(plain, tenants.total), get(task), run(twin, tenants.total)

    parent = keep(Plain.options(**options).remote())
    assert run(parent, children) == (48 * GiB, (None, "a"), 24 * GiB)


def test_each_decorated_task_gets_a_fresh_worker(keep):
    @rayquota.remote(gpu_memory="4GiB")
    def task(size):
        return os.getpid(), tenants.take(size)

    first, second = get(task.remote(3 * GiB)), get(task.remote(3 * GiB))
    assert first[1] and second[1] and first[0] != second[0]
    assert not get(task.options(gpu_memory="2GiB").remote(3 * GiB))[1]


def test_a_plain_tasks_worker_ends_with_it_and_gives_its_promise_back(keep):
    task = ray.remote(lambda: tenants.total()).options(**rayquota.options("40GiB"))
    assert [get(task.remote()), get(task.remote())] == [40 * GiB, 40 * GiB]
    eventually(lambda: not any(card["promised"] for card in cards().values()))


def test_a_worker_that_ray_keeps_for_its_objects_gives_back_what_it_no_longer_uses(keep):
    @rayquota.remote(gpu_memory="48GiB")
    def produce():
        import torch

        tenants.model = torch.empty(20 * GiB, dtype=torch.uint8, device="cuda")
        torch.empty(20 * GiB, dtype=torch.uint8, device="cuda")  # stays in torch's cache
        multiprocessing.get_context("spawn").Lock()  # leaves Python's resource tracker running
        return os.getpid(), [ray.put("kept")]

    owner, (kept,) = get(produce.remote())
    actors = [keep(Limited.options(gpu_memory="48GiB").remote()) for _ in range(2)]
    assert all(run(actor, tenants.take, 47 * GiB) for actor in actors)
    (quota,) = (quota for quota in quotas() if quota["members"][0]["pid"] == owner)
    assert (quota["cards"][0]["limit"], len(quota["members"])) == (0, 2)
    assert "produce" in table.render(rayquota.status(), 80)
    assert get(kept) == "kept"


def test_passing_on_a_workers_runtime_environment_keeps_the_size(keep):
    def size_of_a_child():
        current = ray.get_runtime_context().runtime_env
        return run(Limited.options(runtime_env=current).remote(), tenants.total)

    parent = keep(Limited.options(gpu_memory="2GiB").remote())
    assert run(parent, size_of_a_child) == 4 * GiB
    assert run(parent, lambda: get(ray.remote(size_of_a_child).remote())) == 4 * GiB


def test_the_last_size_given_wins(keep):
    from_dict = Limited.options(**rayquota.options("2GiB"))
    variants = from_dict.options(runtime_env=None), from_dict.options(gpu_memory="8GiB")
    assert [run(keep(each.remote()), tenants.total) for each in variants] == [2 * GiB, 8 * GiB]


def test_a_decorated_class_keeps_its_attributes(keep):
    @rayquota.remote(gpu_memory="1GiB")
    class Model:
        WIDTH = 3

        @staticmethod
        def double(number):
            return 2 * number

        def width(self):
            return Model.double(Model.WIDTH)

    assert get(keep(Model.remote()).width.remote()) == Model.double(Model.WIDTH) == 6


def test_a_size_that_no_card_holds_fails_at_the_call(keep):
    with pytest.raises(rayquota.SizeError, match="largest that fits is 48"):
        Limited.options(gpu_memory="49GiB").remote()
    assert rayquota.options("49GiB", card_memory="98GiB")["num_gpus"] == 0.5
    assert rayquota.options("24GiB", card_memory="96GiB")["num_gpus"] == 0.5
    assert rayquota.options("12GiB", card_memory="24GiB")["num_gpus"] == 0.5
    with pytest.raises(rayquota.CardError, match="suits accelerator_type='A100'"):
        rayquota.options("1GiB", accelerator_type="A100")
