"""One run: all that a job needs to know, and the id that names its folder."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from shardbench.data.corpus import Corpus
from shardbench.runs.catalog import DEFAULTS, SETTINGS, AllSettings
from shardbench.runs.support import why_unsupported
from shardbench.settings.declaration import Job
from shardbench.specs.engines import ENGINES
from shardbench.system.files import digest_value


class Run(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    job: Job
    repeat: int
    settings: AllSettings
    corpus: Corpus | None
    """None for a job that reads no data."""
    eval_corpus: Corpus | None = None

    @property
    def corpora(self) -> list[Corpus]:
        """The corpora whose tokens the run reads."""
        return [corpus for corpus in (self.corpus, self.eval_corpus) if corpus]

    @cached_property
    def id(self) -> str:
        """A digest of what is measured. Defaults are left out, so a new setting changes no id."""
        settings = {}
        for name, value in _changed(self.settings, DEFAULTS).items():
            # SETTINGS does not list a derived field, such as `largest_micro_batch`.
            declared = SETTINGS[name].setting if name in SETTINGS else None
            if not declared or (declared.in_id and self.job not in declared.unmeasured_in):
                settings[name] = value
        shape = self.settings.model
        identity = {
            "job": self.job,
            "repeat": self.repeat,
            "settings": settings,
            "model": shape.hf.digest if shape.hf else _changed(shape, DEFAULTS.model),
            "data": self.corpus and self.corpus.identity,
        }
        if self.eval_corpus:
            identity["eval_data"] = self.eval_corpus.identity
        # A correction gives the runs that it changes new ids, so that no old result is reused.
        if self.settings.has_split_dropout:  # each rank draws its own masks for its heads
            identity["dropout"] = "split"
        if shape.hf and shape.hf.is_balanced and self.corpus:  # with the balancing loss
            identity["experts"] = "balanced"
        if shape.hf and shape.hf.family == "phimoe" and self.corpus:  # with its own threshold
            identity["routing"] = "as configured"
        return digest_value(identity)

    @property
    def unsupported(self) -> str | None:
        """Why it cannot run on any machine, if so."""
        return why_unsupported(self.job, self.settings)

    @property
    def times_storage(self) -> bool:
        """Whether it times a disk, or makes periodic saves that would disturb a run that does."""
        settings = self.settings
        return self.job != "train" or settings.uses_nvme or bool(settings.checkpoint_every)

    @property
    def can_restart(self) -> bool:
        """Whether it can go on from a save. Any other run starts again from its first step."""
        return self.job == "train" and ENGINES[self.settings.engine].can_restart(self.settings)


def _changed(values: BaseModel, defaults: BaseModel) -> dict[str, object]:
    """The fields that differ from their defaults."""
    return {name: value for name, value in vars(values).items() if value != vars(defaults)[name]}
