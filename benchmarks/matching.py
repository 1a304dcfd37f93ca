"""Fine-tunes with TRL on two CPU ranks, with our Trainer and with the stock one, and compares.

By default it runs every family under SFT and DPO with every engine, in fp32. With --pretrained it
fine-tunes that model in bf16 on the paragraphs of a text file, and compares the evaluation losses.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path

import transformers
from compact_state import multiply_in_fp32

from support import matching, needs, ranks, sharded_trainer

EVALUATED = 16


def families(options):
    different = 0
    for engine, method in itertools.product(options.engines, options.methods):
        cases = [(name, method, engine) for name in options.families]
        for case, outcome in ranks.call(matching.compare_all, cases, ranks=2)[0].items():
            print(f"RESULT {', '.join(case)}: {outcome}", flush=True)
            different += not outcome.startswith(matching.SAME)
    return different


def fine_tune(name, text, steps, is_ours):
    """The evaluation loss before and after, and the positions that training computed."""
    import datasets

    multiply_in_fp32(None)
    lines = [line.strip() for line in text.read_text().splitlines() if len(line.split()) > 40]
    # Cut to unequal lengths, which a CPU can afford.
    samples = [" ".join(line.split()[: 8 + len(line) % 33]) for line in lines]
    data = {"eval_dataset": samples[-EVALUATED:], "train_dataset": samples[: 8 * steps]}
    arguments = sharded_trainer.on_cpus() | {"output_dir": "out", "save_strategy": "no"}
    arguments |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    arguments |= {"max_steps": steps, "learning_rate": 1e-4, "bf16": True, "disable_tqdm": True}
    made = matching.build(
        "SFT",
        is_ours,
        arguments,
        model=transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        **{part: datasets.Dataset.from_dict({"text": own}) for part, own in data.items()},
    )
    before = made.evaluate()["eval_loss"]
    positions = matching.train_and_count(made)
    return before, made.evaluate()["eval_loss"], positions


def pretrained(options):
    losses = []
    for is_ours in (False, True):
        run = options.pretrained, options.text, options.steps, is_ours
        ((before, after, positions),) = ranks.call(fine_tune, *run, seconds=3600)
        who = "ours" if is_ours else "stock"
        print(f"RESULT {who}: from {before:.4f} to {after:.4f}, {positions} positions", flush=True)
        losses.append(after)
    print(f"RESULT ours differs by {losses[1] / losses[0] - 1:+.2%}")
    return not abs(losses[1] / losses[0] - 1) < 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {"families": matching.CASES, "methods": matching.METHODS, "engines": matching.ENGINES}
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(values), default=list(values))
    parser.add_argument("--pretrained", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("data/wikitext-2/test.txt"))
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    needs.ranks_are_allowed = True
    sys.exit(bool(pretrained(options) if options.pretrained else families(options)))


if __name__ == "__main__":
    main()
