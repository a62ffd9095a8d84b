"""A module that takes GPU memory as it is imported, as some engines do."""

import os

import ray
from cluster import tenants

import rayquota

if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
    MEMBERS_AT_IMPORT = [member["pid"] for member in rayquota.usage()["members"]]
    TOOK = [tenants.take(tenants.GiB), tenants.take(4 * tenants.GiB)]


class Engine(tenants.Tenant):
    def at_import(self):
        return [os.getpid()] == MEMBERS_AT_IMPORT, TOOK
