"""Fails when a private name that we rely on goes from its library.

The names are read from our modules, so a new one is covered as soon as it is used.
"""

import ast
import importlib
import importlib.util
import re
from functools import cache, reduce
from pathlib import Path

import pytest

from support.experiments import ROOT

PACKAGE = ROOT / "scripts" / "shardbench"
# Each of our modules, and the files of the library in which its names must be defined.
DEFINED_IN = {
    "training/internals/private_compiler.py": (
        "torch",
        ["nn/modules/module.py", "_dynamo/variables/higher_order_ops.py"],
    ),
    "training/internals/private_deepspeed.py": ("deepspeed", ["runtime/**/*.py", "io/*.py"]),
    "training/internals/private_fsdp.py": (
        "torch",
        [
            "nn/modules/module.py",
            "_tensor.py",
            "distributed/fsdp/**/*.py",
            "distributed/tensor/*.py",
        ],
    ),
    "training/internals/private_torch.py": (
        "torch",
        [
            *("nn/modules/module.py", "_C/__init__.pyi", "storage.py", "distributed/**/*.py"),
            *("optim/optimizer.py", "autograd/*.py", "_tensor.py", "_ops.py", "optim/_muon.py"),
        ],
    ),
    "training/internals/private_transformers.py": (
        "transformers",
        [
            "*.py",
            "distributed/*.py",
            "integrations/deepspeed.py",
            "integrations/moe.py",
            "utils/import_utils.py",
            "utils/output_capturing.py",
            "models/ergo/modeling_*.py",
        ],
    ),
    "training/internals/private_zero.py": ("deepspeed", ["runtime/zero/*.py", "runtime/*.py"]),
    "training/internals/private_zero_state.py": ("deepspeed", ["runtime/**/*.py", "utils/*.py"]),
    "watch/private_torch.py": (
        "torch",
        ["nn/modules/module.py", "_dynamo/eval_frame.py", "distributed/fsdp/*.py", "_C/*.pyi"],
    ),
    "watch/private_python.py": ("threading", ["threading.py"]),
}
# Strings of ours, and of Python's, that look like names.
NOT_THEIRS = {"none", "off", "cpu", "nvme", "gds", "default", "fail_on_recompile", "__name__"}
NOT_THEIRS |= {
    "top_level_context",
    "_shared_state",
    "_hf_deepspeed_config_weak_ref",
    "environ",
    "use_reentrant",
}  # `replaced` checks these


@cache
def defined_names(library, *patterns):
    """The functions and attributes that those files define."""
    folder = Path(importlib.util.find_spec(library).origin).parent
    text = "\n".join(path.read_text() for pattern in patterns for path in folder.glob(pattern))
    definitions = r"def (\w+)\(|\.(\w+)(?:: [^=\n]+)? = |^ +(\w+): \S|^(_\w+) = "
    return {"".join(groups) for groups in re.findall(definitions, text, re.MULTILINE)}


def names_used(source):
    """Dotted names that start at `torch`, and the private or quoted names of other objects."""
    dotted, attributes = set(), set()
    for statement in ast.parse(source).body:
        if ast.unparse(statement).startswith("__all__"):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute):
                if re.fullmatch(r"torch(\.\w+)+", ast.unparse(node)):
                    dotted.add(ast.unparse(node))
                elif node.attr.startswith("_"):
                    attributes.add(node.attr)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[_a-z]\w+", str(node.value)):
                attributes.add(node.value)
    # Python stores the `__name` of a class as `_Class__name`.
    return dotted, {re.sub(r"^_[A-Z]\w*?(?=__)", "", name) for name in attributes} - NOT_THEIRS


def test_every_module_of_private_names_is_checked():
    found = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("private_*.py")}
    # Training beside the stock Trainer checks these, in test_versions.py and tests/trainers.
    by_training = {
        f"training/trainers/private_{part}.py" for part in ("trainer", "tuning", "sharding")
    }
    by_training.add("jobs/rehearsal/private_c10d.py")  # in tests/jobs/test_rehearsal.py
    assert found == {*DEFINED_IN, *by_training, "training/internals/private_trl.py"}


def test_a_rehearsal_answers_every_operator_that_communicates():
    import torch

    from shardbench.jobs.rehearsal.private_c10d import _Operators

    names = torch._C._dispatch_get_all_op_names()
    operators = {name.removeprefix("c10d::") for name in names if name.startswith("c10d::")}
    assert operators - set(vars(_Operators)) <= {"barrier", "monitored_barrier_", "check_for_nan"}


@pytest.mark.parametrize("path", DEFINED_IN)
def test_the_library_still_has_each_name(path):
    import torch

    importlib.import_module("shardbench." + path.removesuffix(".py").replace("/", "."))
    dotted, attributes = names_used((PACKAGE / path).read_text())
    assert dotted or attributes
    for name in dotted:
        assert reduce(getattr, name.split(".")[1:], torch) is not None
    library, patterns = DEFINED_IN[path]
    if library == "torch":
        attributes -= {"graph_break", "stats", "unique_graphs"}  # counters, which are tested below
    assert attributes - defined_names(library, *patterns) == set()


def test_a_name_that_is_gone_would_be_noticed():
    _, attributes = names_used('engine._gone(); getattr(zero, "also_gone", None); engine._config')
    assert attributes - defined_names("deepspeed", "runtime/*.py") == {"_gone", "also_gone"}


def test_the_compiler_still_counts_graphs_and_their_breaks():
    import torch

    from shardbench.training.internals import private_compiler

    def in_two_pieces(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    breaks, graphs = private_compiler.graph_breaks(), private_compiler.compilations()
    torch.compile(in_two_pieces, backend="eager")(torch.ones(2))
    assert private_compiler.graph_breaks() > breaks
    assert private_compiler.compilations() == graphs + 2
    private_compiler.free_cuda_graphs()  # its import is inside the function
