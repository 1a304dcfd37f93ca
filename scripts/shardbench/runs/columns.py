"""The names and kinds of a run's columns. docs/results.md describes each."""

from collections.abc import Mapping
from typing import Any

from shardbench.runs import catalog

_KINDS = {"boolean": "bool", "integer": "int", "number": "real", "string": "text", "object": "text"}


def parse(text: str) -> dict[str, str]:
    """Each name's kind, from lines of the form `kind: name name ...`."""
    kinds: dict[str, str] = {}
    for line in text.strip().splitlines():
        kind, names = line.strip().split(":")
        kinds |= dict.fromkeys(names.split(), kind)
    return kinds


def _kind(entry: catalog.SettingEntry) -> str:
    """A setting's kind follows from the JSON type of its values. An object is stored as text."""
    schema = entry.adapter.json_schema(mode="serialization")
    if "anyOf" in schema:  # its type, and then null or the words that `stored` sets apart
        schema = schema["anyOf"][0]
    if schema.get("type") not in _KINDS:
        raise TypeError(f"the setting {entry.name} must hold one switch, number or text")
    return _KINDS[schema["type"]]


SETTINGS = {name: _kind(entry) for name, entry in catalog.SETTINGS.items()}

IDENTITY = parse("""
    text: run_id study
    texts: studies
    text: job
    int: repeat attempt restarts
    text: status reason
    bool: exact predicted largest_micro_batch
    text: recompute_policy
    text: source
""")

MEASURED = parse("""
    int: parameters flops_per_token tokens_per_step measured_steps skipped_steps
    real: step_seconds step_seconds_p25 step_seconds_p75 step_seconds_mean
    real: tokens_per_second tflops_per_device mfu hfu peak_tflops
    int: peak_device_bytes peak_device_reserved_bytes peak_host_bytes nvme_bytes
    real: sustained_tokens_per_second startup_seconds
    real: final_loss bare_step_seconds measuring_overhead wall_seconds
    int: model_bytes gradient_bytes optimizer_bytes activation_bytes
    int: host_model_bytes host_gradient_bytes host_optimizer_bytes
    int: unusable_rows eval_unusable_rows eval_samples
    int: read_rows eval_read_rows read_tokens eval_read_tokens answer_tokens eval_answer_tokens
    real: padding_share eval_padding_share
    bool: unpadded fused_head
    real: eval_loss eval_perplexity eval_accuracy eval_f1
    real: eval_tokens_per_second eval_tflops_per_device eval_mfu
    int: eval_peak_device_bytes eval_peak_device_reserved_bytes eval_peak_host_bytes
    real: saving_step_seconds writer_setup_seconds resume_loss_error resume_state_error
    int: network_bytes_per_step writer_host_bytes bytes_to_device bytes_to_host
    real: stalled_seconds predicted_step_seconds recomputed_share
    real: offloaded_share tiled_share kept_attention_share
    int: graph_breaks recompilations trained_parameters
    real: save_cost_seconds first_stall_seconds first_durable_seconds samples_per_second
    real: matmul_seconds attention_seconds other_kernel_seconds exposed_communication_seconds
    real: exposed_copy_seconds host_optimizer_seconds data_wait_seconds python_seconds
    real: profiled_step_seconds straggler_seconds
    reals: rank_waiting_seconds
    int: straggler_rank throttled_rank
    real: gpu_watts gpu_joules_per_step tokens_per_joule
    real: gpu_clock_mhz gpu_highest_clock_mhz throttled_share
    text: throttle_reasons
    real: compute_seconds compute_seconds_p25 compute_seconds_p75
    int: sent_bytes_per_step
    real: predicted_waiting_seconds predicted_bubble_seconds
    text: why_not_predicted prediction_caveat
    real: expert_imbalance
""")

PROVENANCE = parse("""
    text: slurm_job_id slurm_partition started_at
    texts: hosts
    text: device_name
    int: device_bytes
    text: cpu_name
    int: threads_per_rank host_bytes
    text: filesystem writer_io backend optimizer_class deepspeed_config mobius_plan
    text: data_digest eval_data_digest model_digest model_revision script_digest
    text: read_format eval_read_format read_columns eval_read_columns first_sample eval_first_sample
    text: shardbench_version commit code_fingerprint
    text: python_version torch_version deepspeed_version transformers_version
    text: cuda_version nccl_version driver_version inherited_env packages
    text: not_tuned why_no_flops container bound_cores bound_memory_nodes attention_kernel
    text: adapted_layers why_no_tokens
    bool: shared_device has_infiniband
    texts: rank_places
    text: nccl_transport
""")

SPEEDS = """
    step_seconds step_seconds_p25 step_seconds_p75 step_seconds_mean saving_step_seconds
    tokens_per_second tflops_per_device mfu hfu bare_step_seconds measuring_overhead
    eval_tokens_per_second eval_tflops_per_device eval_mfu stalled_seconds save_cost_seconds
    samples_per_second matmul_seconds attention_seconds other_kernel_seconds
    exposed_communication_seconds exposed_copy_seconds host_optimizer_seconds data_wait_seconds
    python_seconds profiled_step_seconds rank_waiting_seconds straggler_rank straggler_seconds
    gpu_watts gpu_joules_per_step tokens_per_joule sustained_tokens_per_second startup_seconds
""".split()  # noqa: SIM905
"""The columns that are null where ranks share a GPU."""

RUN = IDENTITY | SETTINGS | MEASURED | PROVENANCE
NUMBERS = [name for name, kind in RUN.items() if kind in ("int", "real")]


def stored(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """The column `recompute` is a switch, so the setting's words have a column of their own."""
    if isinstance(row.get("recompute"), str):
        return {**row, "recompute": True, "recompute_policy": row["recompute"]}
    return row
