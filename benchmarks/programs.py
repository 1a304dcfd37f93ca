"""Plays drawn programs on a stock engine and on ours, and reports every difference.

    programs.py zero3|fsdp2|prepare|mobius COUNT [RANKS] [FIRST SEED] [--uneven]

With --uneven, models of transformers get padded, flattened and odd batches. Mobius has none.
A program that the stock engine itself cannot play does not count, so more are drawn.
"""

import os
import sys
from collections import Counter

from support import ranks
from support.programs import comparing, mobius

PER_PROCESS = 100  # stock engines keep every model alive


def play(engine, seeds, count, uneven):
    if engine == "mobius":
        return {seed: mobius.play(seed) or comparing.SAME for seed in seeds}
    return ranks.call(comparing.play_seeds, engine, seeds, uneven, ranks=count, seconds=3600)[0]


def main(engine, programs, count=1, first=0, uneven=False):
    tally = Counter()
    while (left := programs - tally["the same"] - tally["different"]) > 0:
        seeds = range(first, first + min(left, PER_PROCESS))
        first = seeds.stop
        for seed, outcome in play(engine, seeds, count, uneven).items():
            if outcome != comparing.SAME:
                print(f"seed {seed}: {outcome}")
            kind = outcome.partition(":")[0]
            tally[kind if kind in (comparing.SAME, comparing.STOCK_FAILS) else "different"] += 1
        print(f"RESULT {engine} on {count} rank(s), to seed {first - 1}: {dict(tally)}", flush=True)
    return tally["different"]


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    numbers = [int(word) for word in sys.argv[2:] if word != "--uneven"]
    sys.exit(main(sys.argv[1], *numbers, uneven="--uneven" in sys.argv) > 0)
