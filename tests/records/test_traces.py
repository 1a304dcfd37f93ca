"""Traces with known answers. The kernels' names are those of an H100."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.records import traces

GEMM = "nvjet_tst_128x256_64x4_1x2_h_bz_coopA_TNT"
NCCL = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
UPLOAD = "Memcpy HtoD (Pinned -> Device)"


def event(category, name, start, end, tid=1):
    """In seconds."""
    times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
    return {"ph": "X", "cat": category, "name": name, "tid": tid} | times


def step(start, end, **ends_of_phases):
    events = [event("user_annotation", traces.STEP, start, end)]
    for phase, time in ends_of_phases.items():
        events.append(event("user_annotation", traces.END_OF + phase, time, time))
    return events


def parts(events, on_gpu=True, offloads=False):
    """Of the only step, without the parts that take no time."""
    (found,) = traces.parts_of_steps(events, on_gpu, offloads)
    return {name.removesuffix("_seconds"): round(own, 6) for name, own in found.items() if own}


def test_only_what_no_kernel_hides_is_exposed():
    events = [
        *step(0, 20, data=1, backward=14, optimizer=19),
        event("gpu_user_annotation", traces.STEP, 2, 20),  # the profiler's copy of it
        event("kernel", GEMM, 2, 6),
        event("kernel", NCCL, 3, 9),
        event("gpu_memcpy", UPLOAD, 8, 11),
        event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 12, 13),
        event("gpu_memcpy", UPLOAD, 18, 19),
        event("cpu_op", "aten::mm", 1, 2),
    ]
    expected = {"data_wait": 1, "matmul": 4, "exposed_communication": 3, "exposed_copy": 3}
    expected["other_kernel"] = 1
    assert parts(events) == expected | {"python": 8}
    assert parts(events, offloads=True) == expected | {"python": 4, "host_optimizer": 4}


def test_waiting_for_an_update_comes_before_the_copies_beside_it():
    wait = event("user_annotation", traces.WAIT_FOR_HOST_UPDATE, 1, 4)
    events = [*step(0, 5), wait, event("kernel", GEMM, 0, 2), event("gpu_memcpy", UPLOAD, 0, 5)]
    assert parts(events) == {"matmul": 2, "host_optimizer": 2, "exposed_copy": 1}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        (GEMM, "matmul"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", "matmul"),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_128x64_8x5_nt_align1>", "matmul"),
        ("triton_tem_fused_mm_0", "matmul"),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128>>", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16", "attention"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm80", "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_addmm_3", "other_kernel"),
        ("void at::native::vectorized_elementwise_kernel<4>", "other_kernel"),
        (NCCL, "exposed_communication"),
    ],
)
def test_a_kernel_is_known_by_its_name(name, part):
    assert parts([*step(0, 1), event("kernel", name, 0, 1)]) == {part: 1}


def test_on_a_cpu_the_innermost_work_of_the_training_thread_counts():
    events = [
        *step(0, 12, data=1),
        event("cpu_op", "aten::copy_", 0, 1),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 1, 9),
        event("cpu_op", "aten::linear", 1, 4),
        event("cpu_op", "aten::addmm", 2, 4),
        event("user_annotation", "gloo:all_reduce", 3, 8, tid=2),
        event("cpu_op", "aten::copy_", 6, 11, tid=2),
        event("cpu_op", "aten::_scaled_dot_product_flash_attention_for_cpu", 9, 10),
    ]
    expected = {"data_wait": 1, "other_kernel": 1, "matmul": 2, "exposed_communication": 4}
    assert parts(events, on_gpu=False) == expected | {"attention": 1, "python": 3}


def test_a_trace_without_the_gpus_work_has_no_parts():
    assert traces.parts_of_steps([*step(0, 1), event("cpu_op", "aten::mm", 0, 1)], True, True) == []


TIMES = st.tuples(st.integers(-5, 25), st.integers(0, 10))
WORK = st.sampled_from([("kernel", GEMM), ("kernel", NCCL), ("gpu_memcpy", UPLOAD)])


@given(st.lists(st.tuples(WORK, TIMES), min_size=1), st.floats(0.1, 30), st.booleans())
def test_the_parts_add_up_to_the_step(work, timed, on_gpu):
    events = [*step(0, 10, data=2, optimizer=9), *step(10, 20)]
    events += [event(*kind, start, start + length) for kind, (start, length) in work]
    found = traces.parts_of_steps(events, on_gpu=True, offloads_optimizer=True)
    assert [sum(own.values()) for own in found] == pytest.approx([10, 10])
    fitted = traces.fitted(found[0], timed, on_gpu)
    assert sum(fitted.values()) == pytest.approx(timed)
    assert min(fitted.values()) >= 0


def test_what_the_profiler_adds_comes_off_a_gpus_idle_time():
    profiled = dict.fromkeys(traces.PARTS, 0.0) | {"matmul_seconds": 1.0, "python_seconds": 3.0}
    assert traces.fitted(profiled, 2.0, on_gpu=True) == profiled | {"python_seconds": 1.0}
    assert traces.fitted(profiled, 2.0, on_gpu=False)["python_seconds"] == 1.5
