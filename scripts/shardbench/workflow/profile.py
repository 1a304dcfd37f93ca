"""The profile that is in force, with whatever the command line has added."""

import dataclasses
import io
import sys
from contextlib import redirect_stderr, suppress
from typing import Any, cast

from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from snakemake_executor_plugin_submitit import ExecutorSettings


def site_on_the_command_line() -> ExecutorSettings | None:
    """Where jobs would be submitted. In a dry run, Snakemake does not tell the workflow."""
    from snakemake import cli

    # It repeats its notices, and exits if a program of another kind has started the workflow.
    with redirect_stderr(io.StringIO()), suppress(SystemExit):
        _, arguments = cli.parse_args(sys.argv[1:])
        if arguments.executor == "submitit":
            plugin = ExecutorPluginRegistry().get_plugin(arguments.executor)
            return cast(ExecutorSettings, plugin.get_settings(arguments))
    return None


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
