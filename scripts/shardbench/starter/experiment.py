"""A commented experiment for one model and one question."""

import json
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Any

from shardbench.experiment import document
from shardbench.experiment.plan import Plan, load
from shardbench.system.errors import InputError
from shardbench.system.files import write_text

_MOST_LAYOUTS = 6


class Question(StrEnum):
    ENGINE = "engine"
    LAYOUT = "layout"
    FILE_SYSTEM = "file-system"


def draft(question: Question, model: str, **values: Any) -> tuple[str, Plan]:
    """The experiment's text, from the question's template and its `values`, and its plan."""
    import jinja2  # every command imports this module, for `Question`

    ranks = values["nodes"] * values["ranks_per_node"]
    if question == Question.LAYOUT and ranks == 1:
        raise InputError("one rank has only one layout. Give --nodes or --ranks-per-node")
    if values["folders"] and question != Question.FILE_SYSTEM:
        raise InputError("--folder is for --question file-system")
    # People name a model of the hub, or its folder, without our `hf:`, or paste its address.
    model = model.removeprefix("https://huggingface.co/")
    has_prefix = model.lower().startswith(("hf:", "py:"))
    if not has_prefix and ("/" in model or Path(model, "config.json").exists()):
        model = f"hf:{model}"

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    # JSON is YAML, and keeps a name with a colon or a # in it one value.
    templates.filters["value"] = lambda value: json.dumps(value, ensure_ascii=False)
    template = templates.get_template(f"{question}.yaml.jinja")
    values |= {"question": question, "model": model, "ranks": ranks, "layouts": []}
    if question == Question.LAYOUT:  # without GPUs, the layouts are still those for the `cluster`
        values["layouts"] = _best_layouts(template.render(values, has_gpus=True))
    text = template.render(values)
    return text, _checked(text)


def _best_layouts(text: str) -> list[str]:
    from shardbench.advice import forecast, search, search_experiment  # which import pandas

    _checked(text)
    asked = search_experiment.read(document.parse(text, "the experiment"))
    answer = search.search(asked, forecast.from_reports(asked.predictions, None, asked.cluster))
    best = search.best_few(answer.candidates, _MOST_LAYOUTS)
    return [search_experiment.as_line(candidate.choices) for candidate in best]


def _checked(text: str) -> Plan:
    """Plans the experiment, so that one that cannot run leaves no file behind."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "experiment.yaml")
        write_text(path, text)
        try:
            planned = load(path)
        except InputError as error:
            # Without the draft's name, line and cell, which the user has not seen.
            cause = str(error).partition("): ")[2].partition("\n  in the cell")[0] or str(error)
            if cause.startswith("seq_len"):
                cause += ". Give a smaller --seq-len"
            raise InputError(cause) from None
    reasons = [run.unsupported for run in planned.runs.values() if run.job != "probe"]
    if all(reasons):
        raise InputError(f"this model cannot answer that question: {reasons[0]}")
    return planned
