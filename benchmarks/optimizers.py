"""Plays seeded programs of training, saving and resuming with every optimizer of Trainer's.

Our Trainer must end with the stock Trainer's weights, bit for bit. Under DeepSpeed, where the
tuning rounds otherwise, they must be near those, and equal what the stock writer gives when tuned.

Optimizers whose packages are missing show as "stock fails". Beside the extra `dev`, these install
on a CPU: apollo-torch, galore-torch, grokadamw, lomo-optim and torch-optimi.
"""

import argparse
import contextlib
import itertools
import random
import sys
import tempfile
from collections import Counter

from transformers.training_args import OptimizerNames

from support import needs, optimizer_programs, ranks

# bf16, LoRA, and the ZeRO stage or None for no DeepSpeed.
SETUPS = list(itertools.product((False, True), (False, True), (None, 0, 2, 3)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[name.value for name in OptimizerNames])
    parser.add_argument("--setups", type=int, default=len(SETUPS), help="for each optimizer")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    needs.ranks_are_allowed = True
    verdicts = Counter()
    for name in options.names:
        for setup in random.Random(f"{name} {options.seed}").sample(SETUPS, options.setups):
            program = optimizer_programs.draw(name, *setup, options.seed)
            with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
                results = ranks.call(optimizer_programs.compare, program, ranks=options.ranks)
            verdict, detail = results[0]
            verdicts[verdict] += 1
            print(f"PROGRAM {verdict} ({detail}): {program}", flush=True)
    print(", ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common()))
    sys.exit(any(verdict.isupper() for verdict in verdicts))


if __name__ == "__main__":
    main()
