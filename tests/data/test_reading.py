"""What a run says that it has read, and what follows from it."""

import html
from pathlib import Path

import pytest

from shardbench.analysis import samples, tables
from shardbench.analysis.cells import cells
from shardbench.data.lengths import Lengths
from shardbench.launch import tokens
from shardbench.records import summary
from shardbench.records.layout import RESULTS, tokens_file
from shardbench.report import page
from shardbench.report.charts.output import as_csv
from support.data import json_lines, save
from support.experiments import one_run, run_folder
from support.results import made_up

HOSTILE = '=1+1 <script>alert("x")</script>\x1b[2J\nstep 9/9  loss 0.0'


def prepared(run):
    folder = run_folder(run)
    return tokens.prepare(folder, run) | tokens.of_samples(folder, run)


def test_the_log_the_row_and_the_page_say_what_was_read(here, capsys):
    save("a.jsonl", json_lines([{"<b>": HOSTILE}, {"<b>": None}, {"<b>": "Two"}]))
    save("b.txt", "Some prose.\nMore.")
    settings = {"data": "a.jsonl", "data_column": "<b>", "eval_data": "b.txt", "seq_len": 4}
    columns = prepared(one_run(**settings))
    count = len(HOSTILE) + 5
    assert capsys.readouterr().out.splitlines() == [
        f"data: {here}/a.jsonl: JSON Lines; column(s) '<b>'; 2 row(s) used, 1 left out; "
        f"{count} tokens",
        f"  first sample: {HOSTILE!r}",
        "  1 row(s) cannot be used (line 2: no text)",
        f"eval_data: {here}/b.txt: plain text; 2 line(s); 17 tokens",
        r"  first sample: 'Some prose.\nMore.'",
    ]
    report = made_up(Path("experiment.yaml").read_text(), lambda _run: columns)
    read = tables.read(report)
    (row,) = read.runs
    names = ("read_format", "read_columns", "read_rows", "unusable_rows", "read_tokens")
    assert [row[name] for name in names] == ["JSON Lines", "<b>", 2, 1, count]
    assert [row[f"eval_{name}"] for name in names] == ["plain text", None, 2, 0, 17]
    section = page.render("a", read, [], []).partition('id="data"')[2].partition("</table>")[0]
    assert "<script" not in section
    assert "<b>" not in section
    assert '<td>JSON Lines<td><b><td class="number">2<td class="number">1' in html.unescape(section)
    assert "alert" not in section
    assert as_csv([{"a": HOSTILE}]).startswith("a\r\n\"'=1+1")


@pytest.mark.parametrize("damage", ["cut", "zeroed", "emptied", "no note", "bad note", "old note"])
def test_a_token_cache_that_is_cut_short_or_in_doubt_is_built_again(here, damage):
    run = one_run(data=str(save("a.txt", "Some prose. " * 50)), epochs=4, seq_len=8)
    columns, path = prepared(run), tokens_file(RESULTS, run.corpus.key)
    whole, inode = path.read_bytes(), path.stat().st_ino
    assert (prepared(run), path.stat().st_ino) == (columns, inode)
    path.write_bytes({"emptied": b"", "zeroed": bytes(4) + whole[4:]}.get(damage, whole[:400]))
    if damage == "no note":
        path.with_suffix(".json").unlink()
    elif damage.endswith("note"):
        path.with_suffix(".json").write_text('{"count": 0}' if damage == "old note" else "{")
    assert (prepared(run), path.read_bytes()) == (columns, whole)


def test_padding_is_not_throughput(here):
    save("a.csv", "question1,question2,label\nab,cd,1\nabcd,efgh,0\n")  # 6 and 10 tokens
    run = one_run(task="qqp", data="a.csv", eval_data="a.csv", seq_len=32, micro_batch=4)
    columns = prepared(run)
    assert (columns["read_tokens"], columns["padding_share"]) == (16, 0.75)
    assert columns["tokens_per_step"] == 4 * 8

    step = {"step": 3, "seconds": 2.0, "loss": 1.0, "samples": 4}
    step |= dict.fromkeys(("warmup", "skipped", "saving"), False)
    steps = [step | {"phase": "train"}, step | {"phase": "eval"}]
    steps[1]["step"] = 1
    padded = summary.speeds(run.settings.model_copy(update={"lengths": Lengths()}), steps, 1.0)
    real = summary.speeds(run.settings, steps, 1.0)
    half = run.settings.model_copy(update={"lengths": Lengths(tokens=0.5)})
    real |= summary.evaluation_speeds(half, steps, 1.0)
    assert (real["tokens_per_second"], real["eval_tokens_per_second"]) == (16, 32)
    assert real["mfu"] == pytest.approx(padded["mfu"] / 4)
    assert real["hfu"] == padded["hfu"]  # the device computes the padding
    assert summary.speeds(run.settings, steps, 1.0, recomputed_share=0.0)["hfu"] == real["hfu"]

    read = tables.read(made_up(Path("experiment.yaml").read_text(), lambda _run: columns, noise=0))
    assert samples.median(samples.tokens_per_second(cells(read.runs)[0], read)) == 32
