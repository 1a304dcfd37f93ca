"""The profile that is in force, with whatever the command line has added."""

import dataclasses
from typing import Any

from snakemake_executor_plugin_submitit import ExecutorSettings


def in_force(workflow: Any) -> dict[str, Any]:
    """With a profile's keys. Switches are words, as they are in an experiment."""
    resources, site = workflow.resource_settings, workflow.executor_settings
    profile: dict[str, Any] = {"cores": resources.cores}
    if isinstance(site, ExecutorSettings):
        profile = {"executor": "submitit", "jobs": resources.nodes}
        for name, value in dataclasses.asdict(site).items():
            profile[f"submitit-{name.replace('_', '-')}"] = "true" if value is True else value
        defaults = resources.default_resources or {}
        profile["default-resources"] = {
            name: own.raw for name, own in defaults.items() if isinstance(own.raw, int)
        }
    methods = workflow.deployment_settings.deployment_method
    profile["software-deployment-method"] = sorted(str(method) for method in methods)
    return {key: value for key, value in profile.items() if value}
