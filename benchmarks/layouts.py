"""Every pair of kinds of parallelism on every model, and all kinds at once, against one rank.

The tests take only some of these cases. Any difference beyond 1e-5 ends it with an error.
With an argument, it takes only the layouts whose names contain that.
"""

import os
import sys

from support import data, layouts, needs, plain
from support.layouts import INTERLEAVED, PAIRS, REPLICAS, TENSOR, WITH_CONTEXT, WITH_EXPERTS

MODELS = ("own gpt2", "qwen3", "gemma2")
EIGHT = {"ranks_per_node": 8}
LAYOUTS = PAIRS | {
    "tensor-pipeline-shards": EIGHT | TENSOR | INTERLEAVED,
    "tensor-pipeline-replicas": EIGHT | PAIRS["tensor-pipeline"] | REPLICAS,
}
CASES = [(name, model, settings) for name, settings in LAYOUTS.items() for model in MODELS]
for name, settings in WITH_EXPERTS.items():  # DeepSeek has shared experts, and a dense block
    CASES += [(name, "qwen3_moe", settings), (name, "deepseek_v3", settings)]
    CASES += [(f"{name}, stock", "mixtral", settings | {"tuned": False})]
for name, settings in WITH_CONTEXT.items():  # Gemma 2 has windows and capped scores
    CASES += [(name, "qwen3", settings), (name, "gemma2", settings)]
    CASES += [(f"{name}, stock", "mistral", settings | {"tuned": False})]
COMPILED = {"compile": True, "optimizer": "adamw", "lr": 1e-5}


def compare(name, model, settings):
    result = layouts.trained(model, settings)
    layouts.assert_as_on_one_rank(result)
    expected = plain.losses(result.folder.read_run())
    error = max(abs(ours - theirs) for ours, theirs in zip(result.losses, expected, strict=True))
    print(f"RESULT {name}, {model}: the losses differ by {error:.1e}", flush=True)
    return result.row


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    needs.ranks_are_allowed = True
    with data.described_here():
        wanted = "".join(sys.argv[1:2])
        for name, model, settings in CASES:
            if wanted in name:
                compare(name, model, settings)
                layouts.assert_resumes_exactly(model, settings)
        if wanted in (name := "tensor-pipeline, compiled"):
            row = compare(name, "qwen3", PAIRS["tensor-pipeline"] | COMPILED)
            assert (row["not_tuned"], row["graph_breaks"], row["recompilations"]) == (None, 0, 0), (
                row
            )
    print("RESULT all agree, and resume bit for bit")
