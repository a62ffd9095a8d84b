"""Quotas for Ray's actors, tasks, groups and jobs.

Importing this package must stay cheap: Python's start-up hook and `rayquota run` pass through it.
"""
