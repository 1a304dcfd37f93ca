"""What each private name of torch and transformers does for us.

Those that need an engine show in what it computes: the tuning's in tests/tuning and
test_versions.py, the ZeRO state's in tests/checkpointing and tests/jobs/test_resume.py, the
writers' in tests/jobs/test_checkpoint.py, and those of CUDA in tests/tuning/test_on_a_gpu.py.
"""

import io
import os
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from shardbench.training.internals import (
    private_compiler,
    private_fsdp,
    private_torch,
    private_transformers,
)
from support import families


@pytest.mark.parametrize("retains", [False, True])
def test_a_hook_learns_of_the_backward_pass_and_can_act_at_its_end(retains):
    weight, seen = torch.ones(1, requires_grad=True), []

    def hook(_gradients):
        seen.extend([private_torch.in_backward(), private_torch.backward_keeps_graph()])
        private_torch.call_after_backward(lambda: seen.append(weight.grad.item()))

    loss = weight * 3
    loss.grad_fn.register_prehook(hook)
    loss.backward(retain_graph=retains)
    assert (seen, private_torch.in_backward()) == ([True, retains, 3], False)


def test_nodes_are_numbered_in_order_and_later_ones_run_first():
    weight, order = torch.ones(1, requires_grad=True), []
    first = private_torch.next_node_number()
    branches = [weight * 2, weight * 3]
    assert [private_torch.node_number(own.grad_fn) for own in branches] == [first, first + 1]
    for index, branch in enumerate(branches):
        branch.grad_fn.register_prehook(lambda _, index=index: order.append(index))
    sum(branches).backward()
    assert order == [1, 0]


def test_the_innermost_hooks_on_saved_tensors_are_in_force():
    assert private_torch.saved_tensors_hooks_in_force() is None
    with saved_tensors_hooks(abs, abs), saved_tensors_hooks(id, repr):
        assert private_torch.saved_tensors_hooks_in_force() == (id, repr)
    allowed = [private_torch.saved_tensors_hooks_are_allowed()]
    note = allowed.append
    torch.func.grad(lambda x: note(private_torch.saved_tensors_hooks_are_allowed()) or x)(
        torch.ones(())
    )
    assert allowed == [True, False]


def test_a_view_shares_its_tensors_count_of_writes_and_data_does_not():
    tensor = torch.zeros(2, 2)
    tensor.T.add_(1)
    tensor.data.add_(1)
    assert private_torch.writes_to(tensor) == 1
    assert private_torch.viewed_tensor(tensor.T) is tensor
    assert private_torch.viewed_tensor(tensor) is None


def test_packing_pads_each_vector_to_equal_parts():
    by_rank = torch.empty(2, 3)
    private_torch.pack_by_rank([torch.tensor([1.0, 2, 3]), torch.tensor([4.0])], by_rank)
    assert by_rank.tolist() == [[1, 2, 4], [3, 0, 0]]


def test_the_kernels_for_lists_do_what_a_loop_does():
    own, others = [torch.zeros(2, dtype=torch.bfloat16)], [torch.tensor([3.0, 4])]
    private_torch.foreach_copy_(own, others)
    private_torch.foreach_add_(own, others)
    private_torch.foreach_mul_(own, torch.tensor(0.5))
    assert (own[0].tolist(), private_torch.foreach_norm(own)[0]) == ([3, 4], 5)


@pytest.mark.parametrize("method", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_modules_hooks_are_found(method):
    module = nn.Identity()
    assert not private_torch.has_forward_hooks(module)
    handle = getattr(module, method)(print)
    assert private_torch.has_forward_hooks(module)
    assert id(handle.hooks_dict_ref()) in map(id, private_torch.forward_hook_tables(module))


def test_an_optimizers_hooks_are_found_and_shared():
    inner, wrapper = (torch.optim.SGD([torch.ones(1)]) for _ in range(2))
    assert not private_torch.has_step_hooks(inner)
    inner.register_step_post_hook(print)
    assert private_torch.has_step_hooks(inner)
    private_torch.share_state_dict_hooks(inner, wrapper)
    wrapper.register_state_dict_post_hook(lambda _, state: state | {"hooked": True})
    assert inner.state_dict()["hooked"]


def test_a_modules_tables_are_those_that_it_reads():
    module, other = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    private_fsdp.parameter_table(module)["bias"] = other
    assert module.bias is other
    for name in ("saved", "unsaved"):
        module.register_buffer(name, torch.ones(1), persistent=name == "saved")
        assert private_torch.is_persistent(module, name) == (name in module.state_dict())
    other.register_post_accumulate_grad_hook(print)
    assert private_fsdp.post_accumulate_grad_hooks(other) == [print]


def test_tensors_are_mapped_inside_a_dataclass():
    @dataclass
    class Inputs:
        values: list

    assert private_fsdp.map_tensors(torch.neg, Inputs([torch.ones(1)])).values == [-1]


def test_torch_save_leaves_its_storages_to_us():
    def write(file, storage, element_size):
        written.append(len(storage))
        file.write((len(storage) // element_size).to_bytes(8, "little") + bytes(storage))

    file, written = io.BytesIO(), []
    with private_torch.storages_saved_by(write):
        torch.save(torch.arange(3), file, _use_new_zipfile_serialization=False)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert (loaded.tolist(), written) == ([0, 1, 2], [24])


def test_a_dispatch_mode_can_be_left_and_fake_tensors_take_no_memory():
    with private_torch.FakeTensorMode():
        assert isinstance(torch.empty(10**12), private_torch.FakeTensor)
        with private_torch.outside_dispatch_modes():
            assert torch.ones(1).item() == 1


def test_the_profiler_says_that_it_runs_and_what_ran():
    with torch.profiler.profile() as profiler:
        assert private_torch.profiler_is_running()
        private_torch.linear(torch.ones(1, 1), torch.ones(1, 1))
    assert not private_torch.profiler_is_running()
    assert "aten::linear" in private_torch.profiled_names(profiler)


def test_the_compiler_says_what_is_compiled_and_when_it_is_off():
    in_place = nn.Identity()
    in_place.compile()
    modules = nn.Identity(), in_place, torch.compile(nn.Identity())
    assert list(map(private_compiler.is_compiled, modules)) == [False, True, True]
    assert not private_compiler.is_switched_off()
    with torch.compiler.set_stance("force_eager"):
        assert private_compiler.is_switched_off()


def test_compiled_code_takes_any_length_and_sees_a_later_hook():
    private_compiler.configure_compiler()
    module, graphs = nn.Tanh(), private_compiler.compilations()
    compiled = torch.compile(lambda x: module(x) + 1, backend="eager", dynamic=False)
    for length in (2, 3):
        values = torch.zeros(length)
        private_compiler.allow_any_length(values)
        compiled(values)
    assert private_compiler.compilations() == graphs + 1
    module.register_forward_hook(lambda _module, _inputs, output: output + 1)
    assert compiled(values).tolist() == [2, 2, 2]


def test_a_failed_backend_raises_our_error_unless_that_is_suppressed():
    def backend(*_):
        raise ValueError

    with pytest.raises(private_compiler.CompilerError) as raised:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert isinstance(raised.value.inner_exception, ValueError)
    with private_compiler.compiler_errors_suppressed():
        assert torch.compile(lambda x: x + 2, backend=backend)(torch.ones(1)) == 3


def test_a_state_dict_gets_the_names_of_save_pretrained(tmp_path):
    from safetensors.torch import load_file

    config = families.config("mixtral", tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model._keys_to_ignore_on_save = ["model.norm.weight"]
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(private_transformers.as_saved(model, model.state_dict()), saved)
    assert model.state_dict().keys() - saved.keys() > private_transformers.never_saved(model)
    assert private_transformers.attention_implementation(model.config) == "eager"


def test_a_family_draws_the_weights_of_one_part():
    model = transformers.AutoModelForCausalLM.from_config(families.config("llama"))
    part = nn.Linear(64, 64)
    private_transformers.initialise_weights(model, part)
    assert part.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert not part.bias.any()


def test_a_trainer_that_is_set_aside_changes_no_global(tmp_path, monkeypatch):
    from accelerate import PartialState

    monkeypatch.setenv("WORLD_SIZE", "8")
    before = dict(os.environ), dict(PartialState._shared_state)
    with private_transformers.globals_set_aside():
        assert transformers.TrainingArguments(tmp_path, use_cpu=True).world_size == 1
    assert (dict(os.environ), PartialState._shared_state) == before
