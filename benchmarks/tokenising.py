"""The time and the peak memory of tokenising, in this code and in an earlier release.

    python benchmarks/tokenising.py <a text file> <the release's scripts/> [<case> ...]

Each corpus repeats the file's lines. Flat memory shows as the same peak at both of its sizes.
"""

import csv
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

NOW = Path(__file__).parents[1] / "scripts"
GPT2 = "hf:openai-community/gpt2"
# The file, the tokenizer, the length of a pair, and the sizes in MB. Bytes cost least to tokenise,
# so they show the readers' own speed.
CASES = {
    "text": ("a.txt", "bytes", None, (50, 200)),
    "jsonl": ("a.jsonl", "bytes", None, (50, 200)),
    "csv": ("a.csv", "bytes", None, (50, 200)),
    "parquet": ("a.parquet", "bytes", None, (50, 200)),
    "pairs": ("pairs.tsv", "bytes", 128, (30,)),
    "gpt2": ("a.jsonl", GPT2, None, (10,)),
}
# These calls are the same in every release. It plans first, as a user's command does.
TOKENISE = """
import json, sys, time
from pathlib import Path
from shardbench.data import cache
from shardbench.data.sources import Sources

name, tokenizer, pair_length = json.loads(sys.argv[1])
cache.build(Sources(Path()).corpus(name, tokenizer, 256, pair_length), Path("a.tokens"))
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
print(time.process_time())
"""


def repeated(lines, size):
    for line in itertools.cycle(lines):
        yield line
        size -= len(line)
        if size <= 0:
            return


def write(path, lines):
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            while batch := list(itertools.islice(lines, 10_000)):
                writer.write_table(pa.table({"text": batch}))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".txt":
            file.writelines(f"{line}\n" for line in lines)
        elif path.suffix == ".jsonl":
            for number, line in enumerate(lines):
                file.write(json.dumps({"id": number, "text": line}) + "\n")
        elif path.suffix == ".csv":
            csv.writer(file).writerows(itertools.chain([("id", "text")], enumerate(lines)))
        else:
            rows = csv.writer(file, delimiter="\t")
            rows.writerow(["question1", "question2", "label"])
            for number, line in enumerate(lines):
                rows.writerow([line[: len(line) // 2], line[len(line) // 2 :], number % 2])


def tokenise(code, *arguments):
    """The time and the peak of resident memory in words, and the digest of the tokens."""
    command = [sys.executable, "-c", TOKENISE, json.dumps(arguments)]
    start = time.monotonic()
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(code)})
    seconds = time.monotonic() - start
    digest = xxhash.xxh3_64()
    with open("a.tokens", "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    os.remove("a.tokens")
    os.remove("a.json")
    peak, cpu_seconds = map(float, output.split())
    return f"{seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {peak / 1024:,.0f} MiB", digest.digest()


def main(sample, release, *chosen):
    assert not os.listdir(), "run it from an empty folder"
    lines = [line for line in Path(sample).read_text().splitlines() if len(line.strip()) > 4]
    for case in chosen or CASES:
        name, tokenizer, pair_length, sizes = CASES[case]
        for size in sizes:
            write(Path(name), repeated(lines, size * 10**6))
            before, now = (tokenise(code, name, tokenizer, pair_length) for code in (release, NOW))
            os.remove(name)
            assert before[1] == now[1], f"{case}: the tokens differ"
            print(f"{case}, {size:,} MB: release {before[0]}; now {now[0]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
